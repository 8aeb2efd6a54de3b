// Gather and scatter between pages and mapped host memory, over a pointer table of pieces.py.
//
// native_cuda.py mirrors the functions at the end. Raise the ABI version in both whenever one changes.
#include <cuda_runtime.h>
#include <stdint.h>

namespace {

constexpr int abi_version = 1;
// A warp takes a piece. These few fill the link, and leave most of the GPU to the model.
constexpr int most_thread_blocks = 32, threads_per_block = 256, lanes = 32;
constexpr int loads_in_flight = 8;

struct Piece {
  int64_t address, block_stride, start, block_bytes, offset, size;
};

struct Launch {
  const int64_t* words;
  int64_t base, pieces, blocks, blocks_per_slot, to_host;
};

// A load across the link takes microseconds, so each lane starts several before it stores the first.
template <typename Word>
__device__ void copy_piece(int64_t target, int64_t source, int size, int lane) {
  Word* into = reinterpret_cast<Word*>(target);
  const Word* out_of = reinterpret_cast<const Word*>(source);
  const int count = size / sizeof(Word);
  for (int first = lane; first < count; first += lanes * loads_in_flight) {
    Word held[loads_in_flight];
#pragma unroll
    for (int step = 0; step < loads_in_flight; step++) {
      if (first + step * lanes < count) held[step] = out_of[first + step * lanes];
    }
#pragma unroll
    for (int step = 0; step < loads_in_flight; step++) {
      if (first + step * lanes < count) into[first + step * lanes] = held[step];
    }
  }
}

__global__ void __launch_bounds__(threads_per_block) copy_pieces(Launch launch) {
  const Piece* pieces = reinterpret_cast<const Piece*>(launch.words);
  const int64_t* ids = reinterpret_cast<const int64_t*>(pieces + launch.pieces);
  const int64_t* slots = ids + launch.blocks;
  const int thread = blockIdx.x * threads_per_block + threadIdx.x, warps = gridDim.x * threads_per_block / lanes;
  for (int64_t item = thread / lanes; item < launch.pieces * launch.blocks; item += warps) {
    const int64_t position = item / launch.pieces, block = ids[position];
    if (block < 0) continue;
    const Piece piece = pieces[item % launch.pieces];
    const int64_t paged = piece.address + block * piece.block_stride;
    const int64_t packed = launch.base + slots[position / launch.blocks_per_slot] +
                           launch.blocks_per_slot * piece.start +
                           position % launch.blocks_per_slot * piece.block_bytes + piece.offset;
    const int64_t target = launch.to_host ? packed : paged, source = launch.to_host ? paged : packed;
    if ((target | source | piece.size) % sizeof(uint4) == 0) {
      copy_piece<uint4>(target, source, piece.size, thread % lanes);
    } else {
      copy_piece<uint8_t>(target, source, piece.size, thread % lanes);
    }
  }
}

// The runtime is linked statically, so its errors never reach torch's.
const char* words_for(cudaError_t status) { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

}  // namespace

// Both calls need the device's context on the calling thread. Each returns NULL, or what went wrong.
extern "C" {

int kvhal_abi_version(void) { return abi_version; }

const char* kvhal_load(void) {
  cudaFuncAttributes attributes;
  return words_for(cudaFuncGetAttributes(&attributes, copy_pieces));
}

const char* kvhal_launch(const int64_t* words, int64_t base, int64_t pieces, int64_t blocks,
                         int64_t blocks_per_slot, int64_t to_host, cudaStream_t stream) {
  Launch launch = {words, base, pieces, blocks, blocks_per_slot, to_host};
  void* arguments[] = {&launch};
  const int64_t needed = (pieces * blocks * lanes + threads_per_block - 1) / threads_per_block;
  const dim3 grid(needed < most_thread_blocks ? needed : most_thread_blocks);
  return words_for(cudaLaunchKernel(copy_pieces, grid, dim3(threads_per_block), arguments, 0, stream));
}

}  // extern "C"
