// Says what the processor can run. It is a library of its own, because merely loading one that is
// built for AVX2 can crash a processor without it.

extern "C" __attribute__((visibility("default"))) int jaxops_supports_avx2() {
#ifdef __x86_64__
  // Every processor with these two also converts float16.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return 0;
#endif
}
