/* A stand-in for the CUDA driver: one context, which a test can kill. */
static int sticky;

void poison(int code) { sticky = code; }
int cuCtxSynchronize(void) { return sticky; }
int cuCtxGetCurrent(void **context) {
    *context = &sticky;
    return 0;
}
