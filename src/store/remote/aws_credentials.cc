// Finds AWS credentials in the order that the AWS tools use: the environment, a profile's role, a web
// identity, the rest of the profile, the container, the instance.
#include "core/error.h"
#include "core/text.h"
#include "store/remote/credential_formats.h"
#include "store/remote/service.h"
#include "store/remote/settings.h"

namespace tensorferry::remote {
namespace {

constexpr const char* kGetKeys = "get AWS credentials from";

struct AwsFiles {
  std::string name = setting({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"}, "default");
  std::string credentials = path_setting({"AWS_SHARED_CREDENTIALS_FILE"}, "~/.aws/credentials");
  std::string config = path_setting({"AWS_CONFIG_FILE"}, "~/.aws/config");

  [[nodiscard]] AwsProfile read() const {
    return aws_profile_in(text_of_file(credentials), text_of_file(config), name);
  }
};

Credential whole_keys(Credential keys, const std::string& origin) {
  if (keys.secret.empty() || keys.key_id.empty())
    throw invalid("cannot {} {}: it gives no access key with its secret", kGetKeys, origin);
  return keys;
}

std::string required_text(const std::string& file) {
  std::string text = text_of_file(file);
  if (text.empty()) throw invalid("cannot {} {}: it is absent or empty", kGetKeys, printable(file));
  return text;
}

Credentials from_web_identity(const std::string& file, const AwsProfile& profile, const std::string& region) {
  const std::string url =
      setting({"AWS_ENDPOINT_URL_STS", "AWS_ENDPOINT_URL"}, "https://" + aws_host("sts", region));
  const std::string role = setting({"AWS_ROLE_ARN"}, profile["role_arn"]);
  if (role.empty())
    throw invalid("cannot {} {}: AWS_ROLE_ARN names no role for it", kGetKeys, printable(file));
  const std::string session = setting({"AWS_ROLE_SESSION_NAME"}, profile["role_session_name"]);
  const std::string origin = "the role " + printable(role);
  const auto service = std::make_shared<Service>(Route{setting({"AWS_CA_BUNDLE"}, profile["ca_bundle"])});
  return {origin, [=] {
            const Fields form{{"Action", "AssumeRoleWithWebIdentity"},
                              {"Version", "2011-06-15"},
                              {"RoleArn", role},
                              {"RoleSessionName", session.empty() ? "tensorferry" : session},
                              {"WebIdentityToken", required_text(file)}};
            return whole_keys(aws_keys_from_sts(service->post_form(kGetKeys, origin, url, form)), origin);
          }};
}

Credentials from_process(const std::string& command, const std::string& origin) {
  return {origin, [=] { return whole_keys(aws_keys_in_json(output_of(command, origin)), origin); }};
}

// Reads the file again for each fetch, since another tool may renew the keys in it.
Credentials from_section(const AwsFiles& files, Fields AwsProfile::*section, const std::string& origin) {
  return {origin, [=] { return whole_keys(aws_keys_in_section(files.read().*section), origin); }};
}

Credentials from_container(const std::string& url) {
  const std::string origin = "the container's agent";
  if (!may_be_container_agent(url))
    throw invalid("cannot {} {}: {} is neither this machine nor https", kGetKeys, origin,
                  printable(origin_of(url)));
  const std::string token = setting({"AWS_CONTAINER_AUTHORIZATION_TOKEN"});
  const std::string file = setting({"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"});
  const auto service = std::make_shared<Service>(Route{.is_nearby = true});
  return {origin, [=] {
            HttpRequest request{.url = url};
            if (!file.empty() || !token.empty())
              request.headers["authorization"] = file.empty() ? token : required_text(file);
            return whole_keys(aws_keys_in_json(service->call(kGetKeys, origin, request).body), origin);
          }};
}

// Returns an empty string if the server has no such metadata or has never answered. A container may be cut
// off from the server, or only from its sessions, and can still read a public bucket.
std::string instance_metadata(Service& server, const std::string& origin, const HttpRequest& request) try {
  const HttpResponse response = server.call(kGetKeys, origin, request, {401, 403, 404, 405});
  return response.ok() ? response.body : "";
} catch (const Error& error) {
  if (server.has_answered() || error.kind() == Error::Kind::kCancelled) throw;
  return {};
}

Credentials from_instance(const std::string& address) {
  const std::string origin = "the instance's metadata server";
  const std::string base = without_end_slashes(address) + "/latest/";
  const auto sessions = std::make_shared<Service>(Route{.is_nearby = true});
  // The server has had its time to start by then.
  const auto roles = std::make_shared<Service>(Route{.is_nearby = true, .start_up = {}});
  return {origin, [=] {
            const std::string session = instance_metadata(
                *sessions, origin,
                {"PUT", base + "api/token", {{"x-aws-ec2-metadata-token-ttl-seconds", "300"}}});
            HttpRequest request{.url = base + "meta-data/iam/security-credentials/"};
            if (!session.empty()) request.headers["x-aws-ec2-metadata-token"] = session;
            const std::string role = split(instance_metadata(*roles, origin, request), '\n').front();
            if (role.empty()) return Credential();
            request.url += escape(role);
            return whole_keys(aws_keys_in_json(roles->call(kGetKeys, origin, request).body), origin);
          }};
}

Credentials from_machine() {
  if (const std::string path = setting({"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"}); path.starts_with('/'))
    return from_container("http://169.254.170.2" + path);
  if (const std::string url = setting({"AWS_CONTAINER_CREDENTIALS_FULL_URI"}); !url.empty())
    return from_container(url);
  const std::string server =
      setting({"AWS_EC2_METADATA_SERVICE_ENDPOINT"}, runs_on("amazon") ? "http://169.254.169.254" : "");
  if (server.empty() || is_switched_on("AWS_EC2_METADATA_DISABLED")) return no_credentials();
  return from_instance(server);
}

}  // namespace

std::string aws_host(std::string_view service, const std::string& region) {
  return fmt::format("{}.{}.amazonaws.com{}", service, region, region.starts_with("cn-") ? ".cn" : "");
}

AwsProfile chosen_aws_profile() { return AwsFiles().read(); }

Credentials aws_credentials(const AwsProfile& profile, const std::string& region) {
  if (const std::string id = setting({"AWS_ACCESS_KEY_ID"}); !id.empty()) {
    const std::string origin = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
    const Credential keys = whole_keys(
        {setting({"AWS_SECRET_ACCESS_KEY"}), id, setting({"AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN"})},
        origin);
    return {origin, [keys] { return Credential(keys); }};
  }
  const AwsFiles files;
  const std::string origin = "the AWS profile " + printable(profile.name);
  if (profile.in_credentials.empty() && profile.in_config.empty() && profile.name != "default")
    throw invalid("{} is in neither {} nor {}", origin, printable(files.credentials),
                  printable(files.config));
  const auto has = [&](const char* key) { return !profile[key].empty(); };
  // Chains of roles and single sign-on are left to the tool that has set them up.
  const auto from_aws_tool = [&] {
    return from_process(
        "aws configure export-credentials --format process --profile " + shell_word(profile.name),
        "`aws configure export-credentials` for " + origin);
  };
  if (has("role_arn") && !has("web_identity_token_file")) return from_aws_tool();
  const std::string identity = setting({"AWS_WEB_IDENTITY_TOKEN_FILE"}, profile["web_identity_token_file"]);
  if (!identity.empty()) return from_web_identity(identity, profile, region);
  if (has("sso_role_name") || has("sso_account_id")) return from_aws_tool();
  if (profile.in_credentials.contains("aws_access_key_id"))
    return from_section(files, &AwsProfile::in_credentials, origin);
  if (has("login_session")) return from_aws_tool();
  if (has("credential_process"))
    return from_process(profile["credential_process"], "the credential_process of " + origin);
  if (has("aws_access_key_id")) return from_section(files, &AwsProfile::in_config, origin);
  return from_machine();
}

}  // namespace tensorferry::remote
