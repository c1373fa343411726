// Libraries make their handles of cuBLAS and the like in a constructor, whether or not an op uses
// them. So handles can be made, set up and destroyed. Any call that computes is refused.

namespace {

constexpr int kSuccess = 0;

int create(void** handle) {
  static char any_handle;
  *handle = &any_handle;
  return kSuccess;
}

}  // namespace

// The arguments that these ignore need not be declared.
#define CREATES(name)                  \
  extern "C" int name(void** handle) { \
    return create(handle);             \
  }
#define DOES_NOTHING(name) \
  extern "C" int name() {  \
    return kSuccess;       \
  }

CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
CREATES(cudnnCreate)
CREATES(curandCreateGenerator)
CREATES(cusparseCreate)
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasLtDestroy)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetStream_v2)
DOES_NOTHING(cudnnDestroy)
DOES_NOTHING(cudnnSetStream)
DOES_NOTHING(curandDestroyGenerator)
DOES_NOTHING(curandSetPseudoRandomGeneratorSeed)
DOES_NOTHING(curandSetStream)
DOES_NOTHING(cusparseDestroy)
DOES_NOTHING(cusparseSetStream)
