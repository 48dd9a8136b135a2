// Rust's standard library, and so safetensors, needs this one function of bcryptprimitives.dll. Wine 8 lacks that DLL.
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) { return RtlGenRandom(data, (ULONG)size); }
