#include "probe/probe.cuh"

namespace vlfast::probe {
namespace {

__global__ void nothing(int) {}

}  // namespace

void run(Stream stream) { launch("a trial launch", nothing, {dim3(1), dim3(32), 0, stream}, 0); }

}  // namespace vlfast::probe
