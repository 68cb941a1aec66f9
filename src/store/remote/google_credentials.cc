// Finds Google's application default credentials: the named file, gcloud's file, then the metadata server.
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "core/text.h"
#include "store/remote/credential_formats.h"
#include "store/remote/service.h"
#include "store/remote/settings.h"
#include "store/remote/signatures.h"

namespace tensorferry::remote {
namespace {

constexpr const char* kGetToken = "get Google credentials from";
constexpr const char* kTokenUrl = "https://oauth2.googleapis.com/token";

// The JWT's audience is Google's own token URL, wherever the grant is sent.
Fields service_account_grant(const Fields& account, const std::string& origin) {
  const std::int64_t now = Clock::to_time_t(Clock::now());
  const std::string assertion =
      signed_jwt(dump_json({{"alg", "RS256"}, {"typ", "JWT"}, {"kid", value_of(account, "private_key_id")}}),
                 dump_json({{"iss", value_of(account, "client_email")},
                            {"scope", "https://www.googleapis.com/auth/devstorage.read_write"},
                            {"aud", kTokenUrl},
                            {"iat", now},
                            {"exp", now + 3600}}),
                 value_of(account, "private_key"));
  if (assertion.empty()) throw invalid("cannot {} {}: its private_key is no RSA key", kGetToken, origin);
  return {{"grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"}, {"assertion", assertion}};
}

Fields user_grant(const Fields& user) {
  Fields grant{{"grant_type", "refresh_token"}};
  for (const char* key : {"client_id", "client_secret", "refresh_token"}) grant[key] = value_of(user, key);
  return grant;
}

Credential required_token(const std::string& answer, const std::string& origin) {
  Credential token = google_token_in(answer, Clock::now());
  if (token.secret.empty()) throw invalid("cannot {} {}: the answer has no access token", kGetToken, origin);
  return token;
}

Credentials from_account_file(const std::string& path, const std::string& text) {
  const std::string origin = printable(path);
  const Fields account = google_account_in(text);
  const std::string type = value_of(account, "type");
  if (type.empty()) throw invalid("cannot {} {}: it is absent, or no file of credentials", kGetToken, origin);
  // Federated and impersonated accounts are left to the tool that has set them up. It tells no expiry.
  if (type != "service_account" && type != "authorized_user") {
    return {origin, [] {
              const std::string command = "gcloud auth application-default print-access-token";
              return Credential{.secret = output_of(command, "`" + command + "`"),
                                .expiry = Clock::now() + std::chrono::minutes(15)};
            }};
  }
  const std::string url = account.contains("token_uri") ? account.at("token_uri") : kTokenUrl;
  const auto service = std::make_shared<Service>();
  return {origin, [=] {
            const Fields grant =
                type == "authorized_user" ? user_grant(account) : service_account_grant(account, origin);
            return required_token(service->post_form(kGetToken, origin, url, grant), origin);
          }};
}

Credentials from_metadata_server(const std::string& host) {
  const std::string origin = "the machine's metadata server";
  const HttpRequest request{
      .url = fmt::format("http://{}/computeMetadata/v1/instance/service-accounts/default/token", host),
      .headers = {{"metadata-flavor", "Google"}}};
  const auto service = std::make_shared<Service>(Route{.is_nearby = true});
  return {origin, [=] {
            // A machine may have no account, and can still read a public bucket.
            const HttpResponse response = service->call(kGetToken, origin, request, {404});
            return response.ok() ? required_token(response.body, origin) : Credential();
          }};
}

}  // namespace

Credentials google_credentials() {
  if (const std::string path = setting({"GOOGLE_APPLICATION_CREDENTIALS"}); !path.empty())
    return from_account_file(path, text_of_file(path));
  const std::string path =
      path_setting({"CLOUDSDK_CONFIG"}, "~/.config/gcloud") + "/application_default_credentials.json";
  if (const std::string text = text_of_file(path); !text.empty()) return from_account_file(path, text);
  const std::string host = setting({"GCE_METADATA_HOST", "GCE_METADATA_ROOT"},
                                   runs_on("google") ? "metadata.google.internal" : "");
  if (host.empty() || is_switched_on("NO_GCE_CHECK")) return no_credentials();
  return from_metadata_server(host);
}

}  // namespace tensorferry::remote
