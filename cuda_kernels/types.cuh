// Scalar types. NVRTC has no standard headers, so nothing here includes one.
#pragma once

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

struct alignas(16) u128 {
  u32 parts[4];
};

// The unsigned type that moves WIDTH bits in one access.
template <int WIDTH> struct WordOf;
template <> struct WordOf<8> { typedef u8 type; };
template <> struct WordOf<16> { typedef u16 type; };
template <> struct WordOf<32> { typedef u32 type; };
template <> struct WordOf<64> { typedef u64 type; };
template <> struct WordOf<128> { typedef u128 type; };
