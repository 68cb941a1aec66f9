// In the order of the AWS tools: the environment, a web identity, the profile, the container, the instance.
#include <boost/algorithm/string/trim.hpp>
#include <cstring>
#include <ctime>
#include <pugixml.hpp>

#include "core/error.h"
#include "kernel/checksum.h"
#include "store/remote/credentials.h"
#include "store/remote/json_fields.h"
#include "store/remote/service.h"
#include "store/remote/settings.h"

namespace tensorferry::remote {
namespace {

constexpr const char* kAction = "get AWS credentials from";

std::string value_of(const Fields& fields, const std::string& key) {
  return fields.contains(key) ? fields.at(key) : "";
}

// The keys of one section. Indented ones belong to the key above them, and are named `outer.inner`.
Fields read_section(const std::string& file, const std::string& section) {
  Fields fields;
  bool is_inside = false;
  std::string outer;
  for (const std::string& whole : split(text_of_file(file), '\n')) {
    const std::string line = boost::trim_copy(whole);
    if (line.starts_with('[')) {
      is_inside = boost::trim_copy(line.substr(1, line.find(']') - 1)) == section;
      outer.clear();
    }
    const std::size_t equals = line.find('=');
    if (!is_inside || equals == std::string::npos || line[0] == '#' || line[0] == ';') continue;
    const std::string key = boost::trim_copy(line.substr(0, equals));
    const std::string value = boost::trim_copy(line.substr(equals + 1));
    if (whole[0] != ' ' && whole[0] != '\t') outer = value.empty() ? key + "." : "";
    fields[(value.empty() ? "" : outer) + key] = value;
  }
  return fields;
}

struct Profile {
  std::string name = setting({"AWS_PROFILE", "AWS_DEFAULT_PROFILE"}, "default");
  std::string keys_file = setting({"AWS_SHARED_CREDENTIALS_FILE"}, home_folder() + "/.aws/credentials");
  std::string config_file = setting({"AWS_CONFIG_FILE"}, home_folder() + "/.aws/config");

  [[nodiscard]] Fields read() const {
    Fields fields = read_section(keys_file, name);
    fields.merge(read_section(config_file, "profile " + name));
    if (name == "default") fields.merge(read_section(config_file, name));
    if (fields.contains("services"))
      fields.merge(read_section(config_file, "services " + fields.at("services")));
    return fields;
  }
};

// ISO 8601, with or without a fraction and an offset.
Clock::time_point expiry_at(const std::string& text) {
  std::tm time{};
  const char* rest = ::strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &time);
  // The clock ends in 2262.
  if (rest == nullptr || time.tm_year + 1900 > 2250) return Clock::time_point::max();
  std::tm zone{};
  ::strptime(rest + std::strspn(rest, ".0123456789"), "%z", &zone);
  return Clock::from_time_t(::timegm(&time) - zone.tm_gmtoff);
}

Credential complete(Credential credential, const std::string& origin) {
  if (credential.secret.empty() || credential.key_id.empty())
    throw invalid("cannot {} {}: it gives no access key with its secret", kAction, origin);
  return credential;
}

// As a credential process, a container's agent and an instance's metadata server give it.
Credential from_json(const std::string& text, const std::string& origin) {
  const Json fields = Json::parse(text, nullptr, false);
  return complete({text_at(fields, "SecretAccessKey"), text_at(fields, "AccessKeyId"),
                   text_at(fields, fields.contains("Token") ? "Token" : "SessionToken"),
                   expiry_at(text_at(fields, "Expiration"))},
                  origin);
}

std::string required_text(const std::string& file) {
  std::string text = text_of_file(file);
  if (text.empty()) throw invalid("cannot {} {}: it is absent or empty", kAction, printable(file));
  return text;
}

Credentials from_web_identity(const std::string& file, const std::string& role, const std::string& region) {
  const std::string url =
      setting({"AWS_ENDPOINT_URL_STS", "AWS_ENDPOINT_URL"},
              fmt::format("https://sts.{}.amazonaws.com{}", region, region.starts_with("cn-") ? ".cn" : ""));
  const std::string session = setting({"AWS_ROLE_SESSION_NAME"}, "tensorferry");
  const std::string origin = "the role " + printable(role);
  const auto service = std::make_shared<Service>(Route{setting({"AWS_CA_BUNDLE"})});
  return {origin, [=] {
            const std::string form = query_of({{"Action", "AssumeRoleWithWebIdentity"},
                                               {"Version", "2011-06-15"},
                                               {"RoleArn", role},
                                               {"RoleSessionName", session},
                                               {"WebIdentityToken", required_text(file)}});
            const Response response = service->call(
                kAction, origin,
                {"POST", url, {{"content-type", "application/x-www-form-urlencoded"}}, bytes_of(form)});
            pugi::xml_document document;
            document.load_string(response.body.c_str());
            const pugi::xml_node keys = document.select_node("//Credentials").node();
            return complete({keys.child_value("SecretAccessKey"), keys.child_value("AccessKeyId"),
                             keys.child_value("SessionToken"), expiry_at(keys.child_value("Expiration"))},
                            origin);
          }};
}

Credentials from_process(const std::string& command, const std::string& origin) {
  return {origin, [=] { return from_json(output_of(command, origin), origin); }};
}

Credentials from_container(const std::string& url) {
  const std::string origin = "the container's agent";
  const std::string token = setting({"AWS_CONTAINER_AUTHORIZATION_TOKEN"});
  const std::string file = setting({"AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"});
  const auto service = std::make_shared<Service>(Route{.is_nearby = true});
  return {origin, [=] {
            Request request{.url = url};
            if (!file.empty() || !token.empty())
              request.headers["authorization"] = file.empty() ? token : required_text(file);
            return from_json(service->call(kAction, origin, request).body, origin);
          }};
}

Credentials from_instance(const std::string& server) {
  const std::string origin = "the instance's metadata server";
  const std::string base = server.substr(0, server.find_last_not_of('/') + 1) + "/latest/";
  const auto service = std::make_shared<Service>(Route{.is_nearby = true});
  return {origin, [=] {
            Request request{.url = base + "meta-data/iam/security-credentials/"};
            try {
              const Request ask{"PUT", base + "api/token", {{"x-aws-ec2-metadata-token-ttl-seconds", "300"}}};
              request.headers["x-aws-ec2-metadata-token"] = service->call(kAction, origin, ask).body;
            } catch (const Error&) {
              // A container may be cut off from it, and can still read a public bucket.
              if (service->has_answered()) throw;
              return Credential();
            }
            const Response role = service->call(kAction, origin, request, {404});
            if (!role.ok()) return Credential();
            request.url += escape(split(role.body, '\n').front());
            return from_json(service->call(kAction, origin, request).body, origin);
          }};
}

}  // namespace

std::string aws_profile_setting(const std::string& key) { return value_of(Profile().read(), key); }

Credentials aws_credentials(const std::string& region) {
  if (const std::string id = setting({"AWS_ACCESS_KEY_ID"}); !id.empty()) {
    const std::string origin = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
    const Credential keys =
        complete({setting({"AWS_SECRET_ACCESS_KEY"}), id, setting({"AWS_SESSION_TOKEN"})}, origin);
    return {origin, [keys] { return Credential(keys); }};
  }
  const Profile profile;
  const Fields fields = profile.read();
  const std::string origin = "the AWS profile " + printable(profile.name);
  const std::string identity =
      setting({"AWS_WEB_IDENTITY_TOKEN_FILE"}, value_of(fields, "web_identity_token_file"));
  if (!identity.empty())
    return from_web_identity(identity, setting({"AWS_ROLE_ARN"}, value_of(fields, "role_arn")), region);
  // Chains of roles and single sign-on are left to the tool that has set them up.
  if (fields.contains("role_arn") || fields.contains("sso_session") || fields.contains("sso_start_url") ||
      fields.contains("login_session")) {
    return from_process(
        "aws configure export-credentials --format process --profile " + shell_word(profile.name),
        "`aws configure export-credentials` for " + origin);
  }
  if (fields.contains("aws_access_key_id")) {
    return {origin, [=] {
              const Fields now = profile.read();
              return complete({value_of(now, "aws_secret_access_key"), value_of(now, "aws_access_key_id"),
                               value_of(now, "aws_session_token")},
                              origin);
            }};
  }
  if (fields.contains("credential_process"))
    return from_process(fields.at("credential_process"), "the credential_process of " + origin);
  if (fields.empty() && profile.name != "default")
    throw invalid("{} is in neither {} nor {}", origin, printable(profile.keys_file),
                  printable(profile.config_file));

  if (const std::string path = setting({"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"}); path.starts_with('/'))
    return from_container("http://169.254.170.2" + path);
  if (const std::string url = setting({"AWS_CONTAINER_CREDENTIALS_FULL_URI"}); !url.empty())
    return from_container(url);
  const std::string server =
      setting({"AWS_EC2_METADATA_SERVICE_ENDPOINT"}, runs_on("amazon") ? "http://169.254.169.254" : "");
  if (server.empty() || is_switched_on("AWS_EC2_METADATA_DISABLED")) return no_credentials();
  return from_instance(server);
}

}  // namespace tensorferry::remote
