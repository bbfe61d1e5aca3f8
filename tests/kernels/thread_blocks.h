// Just enough CUDA to run the kernels' own source on the host. Each thread of a block is a fibre,
// and __syncthreads() hands over to the next, so a missing barrier shows as a wrong result.
#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <functional>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

struct Index {
    unsigned x, y;
};
static Index threadIdx, blockIdx;

constexpr int BLOCK_SIDE = 16, FIBRES = BLOCK_SIDE * BLOCK_SIDE;
static ucontext_t scheduler, fibres[FIBRES];
static char stacks[FIBRES][1 << 16];
static bool finished[FIBRES];
static int current;
static std::function<void()> body;

static void __syncthreads() { swapcontext(&fibres[current], &scheduler); }

// CuPy compiles with -ftz=true: denormal operands and results count as zero. Each fibre has its own
// floating-point mode, so this does not outlive it.
static void flush_denormals() {
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
    unsigned long mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    asm volatile("msr fpcr, %0" : : "r"(mode | 1 << 24));
#endif
}

static void run_fibre() {
    flush_denormals();
    body();
    finished[current] = true;
}

// Returns 1 if some threads of a block waited at a barrier that the others never reached.
static int run_grid(int blocks) {
    for (blockIdx.x = 0; blockIdx.x < (unsigned)blocks; ++blockIdx.x) {
        for (int i = 0; i < FIBRES; ++i) {
            getcontext(&fibres[i]);
            fibres[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
            fibres[i].uc_link = &scheduler;
            finished[i] = false;
            makecontext(&fibres[i], run_fibre, 0);
        }
        for (int done = 0; done < FIBRES;) {
            for (current = 0; current < FIBRES; ++current) {
                threadIdx = {unsigned(current % BLOCK_SIDE), unsigned(current / BLOCK_SIDE)};
                swapcontext(&scheduler, &fibres[current]);
                done += finished[current];
            }
            if (done && done < FIBRES) return 1;
        }
    }
    return 0;
}

template <class... Arguments, std::size_t... I>
int run_kernel(void (*kernel)(Arguments...), int blocks, long long* values, const char* kinds,
               std::index_sequence<I...>) {
    if (kinds[sizeof...(I)] || (... || (kinds[I] != (std::is_pointer_v<Arguments> ? 'p' : 'i'))))
        return 2;
    body = [=] { kernel((Arguments)values[I]...); };
    return run_grid(blocks);
}

// Returns 2 if the arguments, a 'p' or an 'i' each in `kinds`, do not match the kernel's.
template <class... Arguments>
int run_kernel(void (*kernel)(Arguments...), int blocks, long long* values, const char* kinds) {
    return run_kernel(kernel, blocks, values, kinds, std::index_sequence_for<Arguments...>{});
}

#define EXPORT(kernel)                                                               \
    extern "C" int launch_##kernel(int blocks, long long* values, const char* kinds) { \
        return run_kernel(kernel, blocks, values, kinds);                            \
    }
