/* All that differs between compilers and operating systems. The other files are plain C11. */
#ifndef THREADLOADER_PLATFORM_H
#define THREADLOADER_PLATFORM_H

#include <errno.h>
#include <fcntl.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define X86_64
#endif

/* Compiles one function for more than the baseline. MSVC takes any intrinsic without being told. */
#if defined(__GNUC__) || defined(__clang__)
#define TARGET(features) __attribute__((target(features)))
#else
#define TARGET(features)
#endif

#ifndef _MSC_VER /* GCC, MinGW and clang */

/* For a body that is compiled anew for each caller's instruction set. */
#define INLINE static inline __attribute__((always_inline))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define UNREACHABLE() __builtin_unreachable()
#define IS_LITTLE_ENDIAN (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__)
#define swap_bytes(word) __builtin_bswap64(word)
#define cpu_has_avx2() __builtin_cpu_supports("avx2")
#define cpu_has_bmi2() __builtin_cpu_supports("bmi2")
/* A processor with these two has the common subsets too: F, BW, DQ and VL. */
#define cpu_has_avx512()                                                                           \
    (__builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vnni"))

#else /* MSVC and clang-cl */

#include <intrin.h>

#define INLINE static __forceinline
#define UNLIKELY(condition) (condition)
#define UNREACHABLE() __assume(0)
#define IS_LITTLE_ENDIAN 1
#define swap_bytes(word) _byteswap_uint64(word)
#define cpu_has_avx2() (cpu_features() >> 5 & 1)
#define cpu_has_bmi2() (cpu_features() >> 8 & 1)
#define cpu_has_avx512() (cpu_features() >> 33 & cpu_features() >> 43 & 1)

#ifdef X86_64
#include <immintrin.h>
#ifdef __clang__ /* whose immintrin.h leaves out what the baseline lacks, before release 19 */
#include <smmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#include <avx512fintrin.h>
#include <avx512bwintrin.h>
#include <avx512vbmiintrin.h>
#include <avx512vnniintrin.h>
#endif

/* EBX of CPUID's leaf 7 if the system saves AVX registers, and above it ECX if it saves those of
   AVX-512. CPUID is slow in a VM. */
TARGET("xsave") static inline int64_t cpu_features(void)
{
    static volatile int64_t known = -1;
    if (known < 0) {
        int basic[4], extended[4], limit[4];
        __cpuid(limit, 0);
        __cpuid(basic, 1);
        __cpuidex(extended, 7, 0);
        bool usable = limit[0] >= 7 && basic[2] >> 27 & 1 && (_xgetbv(0) & 6) == 6;
        int64_t above = usable && (_xgetbv(0) & 0xE0) == 0xE0 ? extended[2] & 0xFFFF : 0;
        known = usable ? above << 32 | (uint32_t)extended[1] : 0;
    }
    return known;
}
#endif

#endif

/* What a write to a file, or its replacement, changes. The times count from 1970. */
typedef struct {
    unsigned long long size, changed_ns, modified_ns, number;
} FileVersion;

#ifndef _WIN32

#include <pthread.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static inline double monotonic_seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* Zeroed pages, or NULL. Huge pages save faults in memory that is used only once. */
static inline void *map_pages(size_t size, bool prefers_huge)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (memory == MAP_FAILED)
        return NULL;
#ifdef MADV_HUGEPAGE
    if (prefers_huge)
        madvise(memory, size, MADV_HUGEPAGE);
#endif
    return memory;
}
#define unmap_pages(memory, size) munmap(memory, size)

/* A descriptor for a regular file, or -1. A pipe stays unopened, so Python still gets its data. */
static inline int open_regular_file(const char *path, size_t *size)
{
    struct stat about;
    if (stat(path, &about) || !S_ISREG(about.st_mode))
        return -1;
    *size = (size_t)about.st_size;
    return open(path, O_RDONLY | O_CLOEXEC);
}

/* A descriptor for a regular file that Python has open and that stands at its start, or -1. */
static inline int borrow_unread_file(int handle, size_t *size)
{
    struct stat about;
    if (fstat(handle, &about) || !S_ISREG(about.st_mode) || lseek(handle, 0, SEEK_CUR))
        return -1;
    *size = (size_t)about.st_size;
    return handle; /* closing a duplicate would drop the process's locks on the file */
}
#define give_back_file(file) ((void)0)
#define read_file(file, into, size) read(file, into, size)
#define close_file(file) close(file)

static inline bool regular_file_version(const char *path, FileVersion *version)
{
    struct stat about;
    if (stat(path, &about) || !S_ISREG(about.st_mode))
        return false;
#ifdef __APPLE__
    struct timespec changed = about.st_ctimespec, modified = about.st_mtimespec;
#else
    struct timespec changed = about.st_ctim, modified = about.st_mtim;
#endif
    *version = (FileVersion){about.st_size, changed.tv_sec * 1000000000ull + changed.tv_nsec,
                             modified.tv_sec * 1000000000ull + modified.tv_nsec, about.st_ino};
    return true;
}

typedef pthread_once_t Once;
#define ONCE_INIT PTHREAD_ONCE_INIT
#define run_once(once, function) pthread_once(once, function)

/* One pointer for each thread, which `destroy` gets when the thread ends. */
typedef pthread_key_t ThreadKey;
#define make_thread_key(key, destroy) (pthread_key_create(key, destroy) == 0)
#define thread_value(key) pthread_getspecific(key)
#define set_thread_value(key, value) (pthread_setspecific(key, value) == 0)

#else /* the same for 64-bit Windows */

#define WIN32_LEAN_AND_MEAN
#define NOGDI
#include <io.h>
#include <windows.h>
#undef near
#undef far

#ifdef __MINGW32__ /* With no frame, longjmp skips the unwinding that GCC's frames can crash. */
#undef setjmp
#define setjmp(buffer) _setjmp(buffer, NULL)
#endif

static inline double monotonic_seconds(void)
{
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
}

#define map_pages(size, prefers_huge)                                                              \
    VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE)
#define unmap_pages(memory, size) VirtualFree(memory, 0, MEM_RELEASE)

/* Returns the descriptor if it is a regular file's. Otherwise closes it, and returns -1. */
static inline int keep_if_regular(int file, size_t *size)
{
    struct _stat64 about;
    if (file >= 0 && !_fstat64(file, &about) && (about.st_mode & _S_IFMT) == _S_IFREG) {
        *size = (size_t)about.st_size;
        return file;
    }
    if (file >= 0)
        _close(file);
    return -1;
}

/* `path` is UTF-8. The wide call is the one that Python makes, so the same long paths work. */
static inline int open_regular_file(const char *path, size_t *size)
{
    wchar_t wide[1 << 15];
    bool is_device = strspn(path, "/\\") == 2 && path[2] == '.';
    if (is_device || !MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, 1 << 15))
        return -1;
    return keep_if_regular(_wopen(wide, _O_RDONLY | _O_BINARY | _O_NOINHERIT), size);
}

/* Python may use another C runtime, so it gives the system's handle. A copy shares its position. */
static inline int borrow_unread_file(int handle, size_t *size)
{
    HANDLE given = (HANDLE)(intptr_t)handle, process = GetCurrentProcess(), copy;
    LARGE_INTEGER zero = {0}, position;
    if (GetFileType(given) != FILE_TYPE_DISK ||
        !SetFilePointerEx(given, zero, &position, FILE_CURRENT) || position.QuadPart ||
        !DuplicateHandle(process, given, process, &copy, 0, FALSE, DUPLICATE_SAME_ACCESS))
        return -1;
    int file = _open_osfhandle((intptr_t)copy, _O_RDONLY | _O_BINARY | _O_NOINHERIT);
    if (file < 0)
        CloseHandle(copy);
    return keep_if_regular(file, size);
}
#define give_back_file(file) _close(file)
#define read_file(file, into, size) _read(file, into, (unsigned)min(size, 1u << 30))
#define close_file(file) _close(file)

static inline bool regular_file_version(const char *path, FileVersion *version)
{
    const unsigned long long year_1970 = 116444736000000000; /* in ticks of 100 ns since 1601 */
    size_t size;
    int file = open_regular_file(path, &size);
    if (file < 0)
        return false;
    FILE_BASIC_INFO times;
    BY_HANDLE_FILE_INFORMATION about;
    HANDLE handle = (HANDLE)_get_osfhandle(file);
    bool is_known = GetFileInformationByHandleEx(handle, FileBasicInfo, &times, sizeof times) &&
                    GetFileInformationByHandle(handle, &about);
    _close(file);
    if (is_known)
        *version = (FileVersion){size, (times.ChangeTime.QuadPart - year_1970) * 100,
                                 (times.LastWriteTime.QuadPart - year_1970) * 100,
                                 about.nFileIndexLow};
    return is_known;
}

typedef INIT_ONCE Once;
#define ONCE_INIT INIT_ONCE_STATIC_INIT

static inline void run_once(Once *once, void (*function)(void))
{
    BOOL is_first;
    if (InitOnceBeginInitialize(once, 0, &is_first, NULL) && is_first) {
        function();
        InitOnceComplete(once, 0, NULL);
    }
}

typedef DWORD ThreadKey; /* fiber-local, since only that kind has a destructor */
#define make_thread_key(key, destroy) ((*(key) = FlsAlloc(destroy)) != FLS_OUT_OF_INDEXES)
#define thread_value(key) FlsGetValue(key)
#define set_thread_value(key, value) FlsSetValue(key, value)

#endif

#endif
