// Parses the files and responses that hold credentials. What is absent or malformed reads as empty.
#pragma once
#include "store/remote/credentials.h"
#include "store/remote/url.h"

namespace tensorferry::remote {

// A key that is indented under another is named `outer.inner`.
struct AwsProfile {
  std::string name;
  Fields in_credentials;
  Fields in_config;  // includes the keys of its `services` section

  [[nodiscard]] std::string operator[](const std::string& key) const {
    return value_of(in_credentials.contains(key) ? in_credentials : in_config, key);
  }
};

[[nodiscard]] AwsProfile aws_profile_in(const std::string& credentials, const std::string& config,
                                        const std::string& name);
[[nodiscard]] Credential aws_keys_in_section(const Fields& section);
// Parses the JSON that a credential process, a container's agent or an instance's metadata server gives.
[[nodiscard]] Credential aws_keys_in_json(const std::string& text);
[[nodiscard]] Credential aws_keys_from_sts(const std::string& text);
// The AWS tools send a container's token without TLS only to this machine, and to the agents of ECS and EKS.
[[nodiscard]] bool may_be_container_agent(const std::string& url);

// Returns the strings in a key file, or in the file of gcloud's login.
[[nodiscard]] Fields google_account_in(const std::string& text);
[[nodiscard]] Credential google_token_in(const std::string& text, Clock::time_point now);

}  // namespace tensorferry::remote
