/* With RUNTIME, a CUDA runtime that needs no driver. Otherwise a program that frees through it. */

enum { FROM_RUNTIME = 35 };

#ifdef RUNTIME
int cudaGetLastError(void) { return 0; }
int cudaFree(void *block) { return block ? 1 : FROM_RUNTIME; }
#else
int cudaFree(void *);
int main(void) { return cudaFree(0) != FROM_RUNTIME; }
#endif
