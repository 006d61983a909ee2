// Elementwise functions whose results C++ leaves undefined, or defines unlike NumPy.
#pragma once

typedef long long i64;
typedef unsigned long long u64;

#define PI 3.14159265358979323846
#define LN2 0.69314718055994530942
#define INF __longlong_as_double(0x7ff0000000000000LL)
#define NOT_A_NUMBER __longlong_as_double(0x7ff8000000000000LL)

template <class T> struct Traits { static constexpr bool real = true; typedef T Bits; };
template <> struct Traits<bool> { static constexpr bool real = false; typedef unsigned Bits; };
template <> struct Traits<int> { static constexpr bool real = false; typedef unsigned Bits; };
template <> struct Traits<i64> { static constexpr bool real = false; typedef u64 Bits; };

// Integers wrap in NumPy, so their arithmetic is done unsigned.
template <class T> using Bits = typename Traits<T>::Bits;
template <class T> constexpr bool is_real = Traits<T>::real;

template <class T> T mg_add(T a, T b) { return T(Bits<T>(a) + Bits<T>(b)); }
template <class T> T mg_subtract(T a, T b) { return T(Bits<T>(a) - Bits<T>(b)); }
template <class T> T mg_multiply(T a, T b) { return T(Bits<T>(a) * Bits<T>(b)); }
template <class T> T mg_negative(T a) { return T(-Bits<T>(a)); }
template <class T> T mg_invert(T a) { return ~a; }
inline bool mg_invert(bool a) { return !a; }

template <class T> T mg_absolute(T a) {
  if constexpr (is_real<T>) return fabs(a);
  else return a < T(0) ? mg_negative(a) : a;
}

template <class T> bool mg_isnan(T a) { return a != a; }
template <class T> bool mg_isinf(T a) {
  if constexpr (is_real<T>) return fabs(a) == T(INF);
  else return false;
}
template <class T> bool mg_isfinite(T a) {
  if constexpr (is_real<T>) return fabs(a) < T(INF);
  else return true;
}
template <class T> bool mg_signbit(T a) { return copysign(T(1), a) < T(0); }
template <class T> T mg_sign(T a) { return a > T(0) ? T(1) : a < T(0) ? T(-1) : a == a ? T(0) : a; }

template <class T> T mg_floor(T a) { if constexpr (is_real<T>) return floor(a); else return a; }
template <class T> T mg_ceil(T a) { if constexpr (is_real<T>) return ceil(a); else return a; }
template <class T> T mg_trunc(T a) { if constexpr (is_real<T>) return trunc(a); else return a; }

template <class T> T mg_maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> T mg_minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> T mg_fmax(T a, T b) { return a > b || b != b ? a : b; }
template <class T> T mg_fmin(T a, T b) { return a < b || b != b ? a : b; }

// The half types only store. `nearest` rounds once, with ties to even.
struct Half {
  unsigned short bits;

  // In PTX, since NVRTC comes without cuda_fp16.h.
  operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static Half nearest(float a) {
    Half half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(a));
    return half;
  }
  static Half nearest(double a) {
    Half half;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(half.bits) : "d"(a));
    return half;
  }
};

// The upper half of a float. In integers, since only newer cards have the conversions.
struct BFloat16 {
  unsigned short bits;

  operator float() const { return __uint_as_float(unsigned(bits) << 16); }
  static BFloat16 nearest(float a) {
    const unsigned all = __float_as_uint(a), upper = all >> 16;
    return {(unsigned short)(a != a ? upper | 0x40 : (all + 0x7fff + (upper & 1)) >> 16)};
  }
  // A last bit that says whether anything was cut off keeps a near tie from becoming a tie.
  static BFloat16 nearest(double a) {
    const float cut = __double2float_rz(a);
    return nearest(__uint_as_float(__float_as_uint(cut) | unsigned(double(cut) != a)));
  }
};

template <class A, class B> constexpr bool is_same_type = false;
template <class A> constexpr bool is_same_type<A, A> = true;
template <class T> constexpr bool is_half = is_same_type<T, Half> || is_same_type<T, BFloat16>;

template <class To, class From> To mg_convert(From a) {
  if constexpr (is_same_type<To, From>) return a;
  else if constexpr (is_half<From>) return mg_convert<To>(float(a));
  else if constexpr (is_half<To> && is_real<From>) return To::nearest(a);
  else if constexpr (is_half<To>) return To::nearest(double(a));
  else if constexpr (is_real<From> && !is_real<To> && sizeof(To) > 1) {
    // As on x86, a real that does not fit an integer type becomes its lowest value.
    const To lowest = To(Bits<To>(1) << (8 * sizeof(To) - 1));
    return fabs(a) < -From(lowest) ? To(a) : lowest;
  } else return To(a);
}

template <class T> T mg_reciprocal(T a) {
  if constexpr (is_real<T>) return T(1) / a;
  else return mg_convert<T>(1.0 / double(a));
}

template <class T> T mg_fmod(T a, T b) {
  if constexpr (is_real<T>) return fmod(a, b);
  else return b == 0 || b == -1 ? T(0) : a % b;
}

template <class T> T mg_remainder(T a, T b) {
  const T rest = mg_fmod(a, b);
  if constexpr (is_real<T>) {
    if (rest == 0) return copysign(T(0), b);
  }
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> T mg_floor_divide(T a, T b) {
  const T rest = mg_fmod(a, b);
  const bool rounded_up = rest != 0 && (rest < 0) != (b < 0);
  if constexpr (is_real<T>) {
    if (b == 0) return a / b;
    const T quotient = (a - rest) / b - T(rounded_up);
    if (quotient == 0) return copysign(T(0), a / b);
    const T whole = floor(quotient);
    return quotient - whole > T(0.5) ? whole + 1 : whole;
  } else return b == 0 ? T(0) : b == -1 ? mg_negative(a) : a / b - T(rounded_up);
}

template <class T> T mg_power(T base, T exponent) {
  if constexpr (is_real<T>) return pow(base, exponent);
  else {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : T(1)) : T(0);
    T result = 1;
    for (; exponent; exponent >>= 1, base = mg_multiply(base, base))
      if (exponent & 1) result = mg_multiply(result, base);
    return result;
  }
}

template <class T> T mg_logaddexp(T a, T b) {
  return a == b ? a + T(LN2) : mg_maximum(a, b) + log1p(exp(-fabs(a - b)));
}

template <class T> T mg_logaddexp2(T a, T b) {
  return a == b ? a + T(1) : mg_maximum(a, b) + T(1 / LN2) * log1p(exp2(-fabs(a - b)));
}

// CUDA's hypot is a unit in the last place off, which takes the largest finite value to infinity.
template <class T> T mg_hypot(T a, T b) {
  const T larger = mg_maximum(fabs(a), fabs(b));
  return mg_minimum(fabs(a), fabs(b)) < larger * T(0x1p-30) ? larger : hypot(a, b);
}

template <class T> T mg_sigmoid(T a) {
  const T decay = exp(-fabs(a));
  return (a >= 0 ? T(1) : decay) / (1 + decay);
}

template <class T> T mg_heaviside(T a, T at_zero) { return a != a ? a : a == 0 ? at_zero : T(a > 0); }

template <class T> T mg_spacing(T a) {
  return mg_isinf(a) ? T(NOT_A_NUMBER) : nextafter(a, a < 0 ? T(-INF) : T(INF)) - a;
}

template <class T> T mg_ldexp(T a, i64 exponent) {
  return ldexp(a, int(mg_minimum(mg_maximum(exponent, -100000LL), 100000LL)));
}
template <class T> T mg_mantissa(T a) { int exponent; return frexp(a, &exponent); }
template <class T> int mg_exponent(T a) { int exponent; frexp(a, &exponent); return exponent; }

template <class T> T mg_left_shift(T a, T by) {
  return Bits<T>(by) < 8 * sizeof(T) ? T(Bits<T>(a) << by) : T(0);
}
template <class T> T mg_right_shift(T a, T by) {
  return Bits<T>(by) < 8 * sizeof(T) ? a >> by : a < 0 ? T(-1) : T(0);
}

template <class T> int mg_bitwise_count(T a) { return __popcll(Bits<T>(mg_absolute(a))); }

template <class T> T mg_gcd(T a, T b) {
  Bits<T> x = mg_absolute(a), y = mg_absolute(b);
  while (y) { const Bits<T> rest = x % y; x = y; y = rest; }
  return T(x);
}
template <class T> T mg_lcm(T a, T b) {
  const Bits<T> divisor = mg_gcd(a, b);
  return divisor ? T(Bits<T>(mg_absolute(a)) / divisor * Bits<T>(mg_absolute(b))) : T(0);
}

// Integers that order as values do: the same steps as expr/keys.py.
template <class T> T mg_order_key(T a) { return a; }
inline int mg_order_key(float a) {
  const int magnitude = __float_as_int(a) & 0x7fffffff;
  return a != a ? 0x7fc00000 : a < 0 ? -magnitude : magnitude;
}
inline i64 mg_order_key(double a) {
  const i64 magnitude = __double_as_longlong(a) & 0x7fffffffffffffffLL;
  return a != a ? 0x7ff8000000000000LL : a < 0 ? -magnitude : magnitude;
}
inline float mg_keyed_value(int key) { return key < 0 ? -__int_as_float(-key) : __int_as_float(key); }
inline double mg_keyed_value(i64 key) { return key < 0 ? -__longlong_as_double(-key) : __longlong_as_double(key); }

// Random values: the same steps as expr/random.py.
constexpr u64 GOLDEN = 0x9E3779B97F4A7C15ULL;

inline u64 mix(u64 bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}
inline u64 random_bits(u64 position, u64 first, u64 second) {
  return mix(mix(position * GOLDEN + first) ^ second);
}
template <int PRECISION> double fraction(u64 bits) {
  return double(bits >> (64 - PRECISION)) * (1.0 / double(1ULL << PRECISION));
}
template <int PRECISION> double mg_uniform(i64 position, i64 first, i64 second) {
  return fraction<PRECISION>(random_bits(position, first, second));
}
inline double mg_normal(i64 position, i64 first, i64 second) {
  const u64 bits = random_bits(position, first, second);
  return sqrt(-2 * log(1 - fraction<53>(bits))) * cospi(2 * fraction<53>(mix(bits + GOLDEN)));
}
inline i64 mg_permuted(i64 position, i64 first, i64 second, i64 length) {
  const int bits = max(64 - __clzll(length - 1), 4), low = bits / 2, high = bits - low;
  const int rounds = 2 * max(3, (24 + low - 1) / low);
  const u64 low_mask = (1ULL << low) - 1, high_mask = (1ULL << high) - 1;
  u64 value = position;
  if (value >= u64(length)) return position;  // it might never come back into range
  do {
    u64 left = value >> low, right = value & low_mask;
    for (int round = 0; round < rounds; round += 2) {
      left = (left + mix(right + random_bits(round, first, second))) & high_mask;
      right = (right + mix(left + random_bits(round + 1, first, second))) & low_mask;
    }
    value = left << low | right;
  } while (value >= u64(length));
  return value;
}
