#pragma once

constexpr int kThreads = 256;
constexpr float kEpsilon = 1e-6f;
