#include "store/remote/signatures.h"

#include <fmt/chrono.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/hmac.h>
#include <openssl/pem.h>

#include <algorithm>
#include <boost/algorithm/hex.hpp>
#include <boost/algorithm/string/classification.hpp>
#include <vector>

#include "core/error.h"
#include "core/text.h"
#include "kernel/checksum.h"
#include "store/remote/fork_guard.h"

namespace tensorferry::remote {
namespace {

using Digest = std::vector<unsigned char>;

constexpr const char* kAlgorithm = "AWS4-HMAC-SHA256";

Digest bytes_in(const std::string& text) { return {text.begin(), text.end()}; }

std::string hex(const Digest& digest) { return fmt::format("{:02x}", fmt::join(digest, "")); }

Digest hashed(const EVP_MD* kind, Bytes message) {
  const ForkGuard guard;
  Digest digest(EVP_MD_size(kind));
  if (EVP_Digest(message.data(), message.size(), digest.data(), nullptr, kind, nullptr) != 1)
    throw invalid("this machine's OpenSSL does not allow {}", EVP_MD_name(kind));
  return digest;
}

Digest hmac(const Digest& key, const Digest& message) {
  Digest digest(EVP_MD_size(EVP_sha256()));
  HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), message.data(), message.size(), digest.data(),
       nullptr);
  return digest;
}

std::string base64(const Digest& bytes) {
  Digest text(bytes.size() / 3 * 4 + 5);
  const int length = EVP_EncodeBlock(text.data(), bytes.data(), static_cast<int>(bytes.size()));
  return {text.begin(), text.begin() + length};
}

std::string base64_for_urls(const Digest& bytes) {
  std::string text = base64(bytes);
  std::ranges::replace(text, '+', '-');
  std::ranges::replace(text, '/', '_');
  std::erase(text, '=');
  return text;
}

}  // namespace

void sign_for_s3(HttpRequest& request, const Credential& keys, const std::string& region,
                 Clock::time_point now) {
  const ForkGuard guard;
  const std::string time = fmt::format("{:%Y%m%dT%H%M%SZ}", fmt::gmtime(Clock::to_time_t(now)));
  const std::string scope = fmt::format("{}/{}/s3/aws4_request", time.substr(0, 8), region);
  const std::string origin = origin_of(request.url);
  const std::size_t host = origin.find("://") + 3;
  std::vector<std::string> target = split(request.url.substr(request.url.find('/', host)), '?');
  target.resize(2);

  request.headers["host"] = origin.substr(host);
  request.headers["x-amz-date"] = time;
  const std::string payload =
      request.headers.try_emplace("x-amz-content-sha256", "UNSIGNED-PAYLOAD").first->second;
  if (!keys.session.empty()) request.headers["x-amz-security-token"] = keys.session;
  std::string lines;
  std::string names;
  for (const auto& [name, value] : request.headers) {
    lines += fmt::format("{}:{}\n", name, value);
    names += (names.empty() ? "" : ";") + name;
  }
  const std::string canonical =
      fmt::format("{}\n{}\n{}\n{}\n{}\n{}", request.method, target[0], target[1], lines, names, payload);

  Digest key = bytes_in("AWS4" + keys.secret);
  for (const std::string& part : split(scope, '/')) key = hmac(key, bytes_in(part));
  const std::string statement =
      fmt::format("{}\n{}\n{}\n{}", kAlgorithm, time, scope, hex_sha256(bytes_of(canonical)));
  request.headers["authorization"] =
      fmt::format("{} Credential={}/{}, SignedHeaders={}, Signature={}", kAlgorithm, keys.key_id, scope,
                  names, hex(hmac(key, bytes_in(statement))));
}

std::string signed_jwt(const std::string& header, const std::string& claims, const std::string& pem) {
  const ForkGuard guard;
  const std::unique_ptr<BIO, decltype(&BIO_free)> source(BIO_new_mem_buf(pem.c_str(), -1), BIO_free);
  std::string no_password;
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(source.get(), nullptr, nullptr, no_password.data()), EVP_PKEY_free);
  if (!key) return {};
  const std::string text = base64_for_urls(bytes_in(header)) + "." + base64_for_urls(bytes_in(claims));
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  Digest signature(EVP_PKEY_size(key.get()));
  std::size_t size = signature.size();
  const bool is_signed =
      EVP_DigestSignInit(context.get(), nullptr, EVP_sha256(), nullptr, key.get()) == 1 &&
      EVP_DigestSign(context.get(), signature.data(), &size, bytes_in(text).data(), text.size()) == 1;
  return is_signed ? text + "." + base64_for_urls(signature) : "";
}

std::string multipart_etag(std::span<const std::string> part_etags) {
  std::string digests;
  for (const std::string& etag : part_etags) {
    if (etag.size() % 2 != 0 || !std::ranges::all_of(etag, boost::is_xdigit())) return {};
    digests += boost::algorithm::unhex(etag);
  }
  return fmt::format("{}-{}", hex(hashed(EVP_md5(), bytes_of(digests))), part_etags.size());
}

std::string hex_sha256(Bytes content) { return hex(hashed(EVP_sha256(), content)); }

std::string base64_md5(Bytes content) { return base64(hashed(EVP_md5(), content)); }

std::string base64_crc32c(Bytes content) {
  const std::uint32_t checksum = crc32c(content);
  Digest big_endian;
  for (const int shift : {24, 16, 8, 0}) big_endian.push_back(checksum >> shift);
  return base64(big_endian);
}

}  // namespace tensorferry::remote
