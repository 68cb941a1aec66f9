// Google's application default credentials: the named file, gcloud's file, then the metadata server.
#include <openssl/evp.h>
#include <openssl/pem.h>

#include <algorithm>

#include "core/error.h"
#include "core/json.h"
#include "kernel/checksum.h"
#include "store/remote/credentials.h"
#include "store/remote/json_fields.h"
#include "store/remote/service.h"
#include "store/remote/settings.h"

namespace tensorferry::remote {
namespace {

constexpr const char* kAction = "get Google credentials from";
constexpr const char* kScope = "https://www.googleapis.com/auth/devstorage.read_write";
constexpr std::int64_t kTokenSeconds = 3600;

const unsigned char* unsigned_data(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

// In the alphabet for URLs, and without padding.
std::string base64(std::string_view bytes) {
  std::string text(bytes.size() / 3 * 4 + 5, '\0');
  text.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()), unsigned_data(bytes),
                              static_cast<int>(bytes.size())));
  std::ranges::replace(text, '+', '-');
  std::ranges::replace(text, '/', '_');
  std::erase(text, '=');
  return text;
}

// RS256. Empty if `pem` is no key.
std::string signature_of(std::string_view text, const std::string& pem) {
  const std::unique_ptr<BIO, decltype(&BIO_free)> source(BIO_new_mem_buf(pem.c_str(), -1), BIO_free);
  std::string no_password;
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(source.get(), nullptr, nullptr, no_password.data()), EVP_PKEY_free);
  if (!key) return {};
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  std::string signature(EVP_PKEY_size(key.get()), '\0');
  std::size_t size = signature.size();
  const bool is_signed = EVP_DigestSignInit(context.get(), nullptr, EVP_sha256(), nullptr, key.get()) == 1 &&
                         EVP_DigestSign(context.get(), reinterpret_cast<unsigned char*>(signature.data()),
                                        &size, unsigned_data(text), text.size()) == 1;
  return signature.substr(0, is_signed ? size : 0);
}

Fields service_account_grant(const Json& account, const std::string& url, const std::string& origin) {
  const std::int64_t now = Clock::to_time_t(Clock::now());
  const std::string claims =
      base64(dump_json({{"alg", "RS256"}, {"typ", "JWT"}, {"kid", text_at(account, "private_key_id")}})) +
      "." +
      base64(dump_json({{"iss", text_at(account, "client_email")},
                        {"scope", kScope},
                        {"aud", url},
                        {"iat", now},
                        {"exp", now + kTokenSeconds}}));
  const std::string signature = signature_of(claims, text_at(account, "private_key"));
  if (signature.empty()) throw invalid("cannot {} {}: its private_key is no RSA key", kAction, origin);
  return {{"grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"},
          {"assertion", claims + "." + base64(signature)}};
}

Fields user_grant(const Json& user) {
  Fields grant{{"grant_type", "refresh_token"}};
  for (const char* key : {"client_id", "client_secret", "refresh_token"}) grant[key] = text_at(user, key);
  return grant;
}

Credential token_in(const Response& response, const std::string& origin) {
  const Json fields = Json::parse(response.body, nullptr, false);
  const std::int64_t seconds =
      std::min(count_at(fields, "expires_in").value_or(kTokenSeconds), 24 * kTokenSeconds);
  Credential token{.secret = text_at(fields, "access_token"),
                   .expiry = Clock::now() + std::chrono::seconds(seconds)};
  if (token.secret.empty()) throw invalid("cannot {} {}: the answer has no access token", kAction, origin);
  return token;
}

Credentials from_file(const std::string& path, const std::string& text) {
  const std::string origin = printable(path);
  const Json account = Json::parse(text, nullptr, false);
  const std::string type = text_at(account, "type");
  if (type.empty()) throw invalid("cannot {} {}: it is absent, or no file of credentials", kAction, origin);
  // Federated and impersonated accounts are left to the tool that has set them up. It tells no expiry.
  if (type != "service_account" && type != "authorized_user") {
    return {origin, [] {
              const std::string command = "gcloud auth application-default print-access-token";
              return Credential{.secret = output_of(command, "`" + command + "`"),
                                .expiry = Clock::now() + std::chrono::minutes(15)};
            }};
  }
  const std::string given = text_at(account, "token_uri");
  const std::string url = given.empty() ? "https://oauth2.googleapis.com/token" : given;
  const auto service = std::make_shared<Service>();
  return {origin, [=] {
            const std::string form =
                query_of(type == "authorized_user" ? user_grant(account)
                                                   : service_account_grant(account, url, origin));
            const Request request{
                "POST", url, {{"content-type", "application/x-www-form-urlencoded"}}, bytes_of(form)};
            return token_in(service->call(kAction, origin, request), origin);
          }};
}

Credentials from_metadata_server(const std::string& host) {
  const std::string origin = "the machine's metadata server";
  const Request request{
      .url = fmt::format("http://{}/computeMetadata/v1/instance/service-accounts/default/token", host),
      .headers = {{"metadata-flavor", "Google"}}};
  const auto service = std::make_shared<Service>(Route{.is_nearby = true});
  return {origin, [=] {
            // A machine may have no account, and can still read a public bucket.
            const Response response = service->call(kAction, origin, request, {404});
            return response.ok() ? token_in(response, origin) : Credential();
          }};
}

}  // namespace

Credentials google_credentials() {
  if (const std::string path = setting({"GOOGLE_APPLICATION_CREDENTIALS"}); !path.empty())
    return from_file(path, text_of_file(path));
  const std::string path = setting({"CLOUDSDK_CONFIG"}, home_folder() + "/.config/gcloud") +
                           "/application_default_credentials.json";
  if (const std::string text = text_of_file(path); !text.empty()) return from_file(path, text);
  const std::string host =
      setting({"GCE_METADATA_HOST"}, runs_on("google") ? "metadata.google.internal" : "");
  if (host.empty() || is_switched_on("NO_GCE_CHECK")) return no_credentials();
  return from_metadata_server(host);
}

}  // namespace tensorferry::remote
