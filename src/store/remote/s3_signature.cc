#include "store/remote/s3_signature.h"

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <openssl/hmac.h>
#include <openssl/sha.h>

#include <vector>

#include "core/text.h"

namespace tensorferry::remote {
namespace {

using Digest = std::vector<unsigned char>;

constexpr const char* kAlgorithm = "AWS4-HMAC-SHA256";
constexpr const char* kPayload = "UNSIGNED-PAYLOAD";

Digest bytes_in(const std::string& text) { return {text.begin(), text.end()}; }

std::string hex(const Digest& digest) { return fmt::format("{:02x}", fmt::join(digest, "")); }

Digest sha256(const Digest& message) {
  Digest digest(SHA256_DIGEST_LENGTH);
  SHA256(message.data(), message.size(), digest.data());
  return digest;
}

Digest hmac(const Digest& key, const Digest& message) {
  Digest digest(SHA256_DIGEST_LENGTH);
  HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), message.data(), message.size(), digest.data(),
       nullptr);
  return digest;
}

}  // namespace

void sign_for_s3(Request& request, const Credential& keys, const std::string& region, Clock::time_point now) {
  const std::string time = fmt::format("{:%Y%m%dT%H%M%SZ}", fmt::gmtime(Clock::to_time_t(now)));
  const std::string scope = fmt::format("{}/{}/s3/aws4_request", time.substr(0, 8), region);
  const std::string origin = origin_of(request.url);
  const std::size_t host = origin.find("://") + 3;
  std::vector<std::string> target = split(request.url.substr(request.url.find('/', host)), '?');
  target.resize(2);

  request.headers["host"] = origin.substr(host);
  request.headers["x-amz-date"] = time;
  request.headers["x-amz-content-sha256"] = kPayload;
  if (!keys.session.empty()) request.headers["x-amz-security-token"] = keys.session;
  std::string lines;
  std::string names;
  for (const auto& [name, value] : request.headers) {
    lines += fmt::format("{}:{}\n", name, value);
    names += (names.empty() ? "" : ";") + name;
  }
  const std::string canonical =
      fmt::format("{}\n{}\n{}\n{}\n{}\n{}", request.method, target[0], target[1], lines, names, kPayload);

  Digest key = bytes_in("AWS4" + keys.secret);
  for (const std::string& part : split(scope, '/')) key = hmac(key, bytes_in(part));
  const std::string statement =
      fmt::format("{}\n{}\n{}\n{}", kAlgorithm, time, scope, hex(sha256(bytes_in(canonical))));
  request.headers["authorization"] =
      fmt::format("{} Credential={}/{}, SignedHeaders={}, Signature={}", kAlgorithm, keys.key_id, scope,
                  names, hex(hmac(key, bytes_in(statement))));
}

}  // namespace tensorferry::remote
