#include "recipe/hashing.h"

#include <algorithm>
#include <limits>

namespace tensorferry {
namespace {

bool is_prime(std::int64_t number) {
  for (std::int64_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) return false;
  }
  return number > 1;
}

std::uint64_t split_mix(std::uint64_t seed, std::uint64_t step) {
  std::uint64_t bits = seed + step * 0x9E3779B97F4A7C15U;
  bits = (bits ^ bits >> 30U) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ bits >> 27U) * 0x94D049BB133111EBU;
  return bits ^ bits >> 31U;
}

}  // namespace

Value::List primes_from(std::int64_t least, std::int64_t count) {
  Value::List primes;
  for (std::int64_t number = least; std::ssize(primes) < count; ++number) {
    if (is_prime(number)) primes.emplace_back(number);
  }
  return primes;
}

Value::List hash_multipliers(std::int64_t seed, std::int64_t bound, std::int64_t count) {
  const std::uint64_t half = std::max<std::int64_t>(std::numeric_limits<std::int64_t>::max() / bound / 2, 1);
  Value::List multipliers;
  for (std::int64_t i = 0; i < count; ++i)
    multipliers.emplace_back(static_cast<std::int64_t>(2 * (split_mix(seed, i + 2) % half) + 1));
  return multipliers;
}

}  // namespace tensorferry
