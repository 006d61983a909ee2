// Compares the fields that `parameters.py` packs with those of the kernel's `Params`.
#pragma once

template <class Declared, class Given> constexpr bool accepts = false;
template <class T> constexpr bool accepts<T, T> = true;
template <class T> constexpr bool accepts<T*, void*> = true;
template <> constexpr bool accepts<void*, void*> = true;

#define CHECK_FIELD(field, Given, offset) \
  static_assert(accepts<decltype(Params().field), Given>, "wrong type for " #field); \
  static_assert(__INTADDR__(&((Params*)0)->field) == offset, "wrong offset for " #field)
