// Moves the 16-bit elements of 8x8 matrices between the lanes of a warp.
//
// In a fragment, lane l holds columns 2 * (l % 4) and the next of row l / 4.
#include "../registers.h"
#include "table.h"

namespace ptx {
namespace {

constexpr int kMostMatrices = 4;

struct HalfPlace {
  int source;
  int lane;
  int half;
};

// `locate(matrix, row, column)` says where an element is. The mode is 1 to transpose.
template <class Locate>
void gather_fragments(Registers& registers, const Instruction& instruction, Lanes lanes,
                      Locate locate) {
  const int count =
      instruction.result_count < kMostMatrices ? instruction.result_count : kMostMatrices;
  Word words[kMostMatrices] = {};
  WordShadows shadows[kMostMatrices];
  for (int matrix = 0; matrix < count; ++matrix) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int half = 0; half < 2; ++half) {
        const int row = lane / 4;
        const int column = lane % 4 * 2 + half;
        const HalfPlace from =
            instruction.mode != 0 ? locate(matrix, column, row) : locate(matrix, row, column);
        const u32 word = instruction.source(from.source);
        const u32 bits = registers.words[word].lanes[from.lane] >> 16 * from.half & 0xffff;
        words[matrix].lanes[lane] |= bits << 16 * half;
        if (registers.exact != nullptr) {
          shadows[matrix].halves[half][lane] = registers.shadows[word].halves[from.half][from.lane];
        }
      }
    }
  }
  for (int matrix = 0; matrix < count; ++matrix) {
    copy_lanes(registers.words[instruction.result(matrix)], words[matrix], lanes);
    if (registers.exact != nullptr) {
      registers.shadows[instruction.result(matrix)] = shadows[matrix];
    }
  }
}

// For `ldmatrix`: lane 8 * m + r has loaded row r of matrix m into the four sources.
void distribute_rows_exactly(Registers& registers, const Instruction& instruction, Lanes lanes) {
  gather_fragments(registers, instruction, lanes, [](int matrix, int row, int column) {
    return HalfPlace{column / 2, 8 * matrix + row, column % 2};
  });
}

// The same for bits alone. Its sources are temporaries, so no result is one of them.
void distribute_rows(Registers& registers, const Instruction& instruction, Lanes lanes) {
  const u32* rows[4];
  for (int place = 0; place < 4; ++place) {
    rows[place] = registers.words[instruction.source(place)].lanes;
  }
  for (int matrix = 0; matrix < instruction.result_count && matrix < kMostMatrices; ++matrix) {
    Word word;
    for (int place = 0; place < 4; ++place) {
      const u32* pairs = rows[place] + 8 * matrix;
      if (instruction.mode == 0) {
#pragma GCC unroll 8
        for (int row = 0; row < 8; ++row) {
          word.lanes[4 * row + place] = pairs[row];
        }
      } else {
        for (int pair = 0; pair < 4; ++pair) {
          const u32 even = pairs[2 * pair];
          const u32 odd = pairs[2 * pair + 1];
          word.lanes[8 * place + pair] = (even & 0xffff) | odd << 16;
          word.lanes[8 * place + 4 + pair] = even >> 16 | (odd & 0xffff'0000);
        }
      }
    }
    copy_lanes(registers.words[instruction.result(matrix)], word, lanes);
  }
}

void move_matrix(Registers& registers, const Instruction& instruction, Lanes lanes) {
  gather_fragments(registers, instruction, lanes, [](int, int row, int column) {
    return HalfPlace{0, 4 * row + column / 2, column % 2};
  });
}

}  // namespace

void add_fragment_handlers(HandlerTable& table) {
  table["ldmatrix"] = {distribute_rows, distribute_rows_exactly};
  table["movmatrix"] = {move_matrix, move_matrix};
}

}  // namespace ptx
