// Compares the fields that `parameters.py` packs with those of the kernel's `Params`.
#pragma once

// Enumerators, since NVRTC would emit a device variable for each constant.
template <class Declared, class Given> struct Accepts { enum { value = false }; };
template <class T> struct Accepts<T, T> { enum { value = true }; };
template <class T> struct Accepts<T*, void*> { enum { value = true }; };
template <> struct Accepts<void*, void*> { enum { value = true }; };

#define CHECK_FIELD(field, Given, offset) \
  static_assert(Accepts<decltype(Params().field), Given>::value, "wrong type for " #field); \
  static_assert(__INTADDR__(&((Params*)0)->field) == offset, "wrong offset for " #field)
