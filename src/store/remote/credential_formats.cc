#include "store/remote/credential_formats.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string/case_conv.hpp>
#include <boost/algorithm/string/trim.hpp>
#include <ctime>

#include "store/remote/documents.h"

namespace tensorferry::remote {
namespace {

// The words of a section's title may be quoted.
std::vector<std::string> title_words(std::string title) {
  std::erase_if(title, [](char c) { return c == '"' || c == '\''; });
  std::vector<std::string> words = split(title, ' ');
  std::erase(words, "");
  return words;
}

// Parses one section as Python's configparser does, which the AWS tools use.
Fields section_in(const std::string& text, const std::string& title) {
  const std::vector<std::string> wanted = title_words(title);
  Fields fields;
  bool is_inside = false;
  std::string outer;
  std::size_t outer_indent = std::string::npos;
  for (const std::string& whole : split(text, '\n')) {
    const std::string line = boost::trim_copy(whole);
    if (line.empty() || line[0] == '#' || line[0] == ';') continue;
    const std::size_t indent = whole.find(line[0]);
    if (line[0] == '[') {
      is_inside = title_words(line.substr(1, line.find(']') - 1)) == wanted;
      outer_indent = std::string::npos;
    } else if (const std::size_t end = line.find_first_of("=:"); is_inside && end != std::string::npos) {
      const std::string key = boost::to_lower_copy(boost::trim_copy(line.substr(0, end)));
      const bool is_nested = indent > outer_indent;
      if (!is_nested) std::tie(outer, outer_indent) = std::pair(key.substr(0, 64) + ".", indent);
      fields[is_nested ? outer + key : key] = boost::trim_copy(line.substr(end + 1));
    }
  }
  return fields;
}

// Parses ISO 8601, with or without a fraction and an offset.
Clock::time_point expiry_at(const std::string& text) {
  std::tm time{};
  const char* rest = ::strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &time);
  if (rest == nullptr) return Clock::time_point::max();
  std::tm zone{};
  ::strptime(rest + std::strspn(rest, ".0123456789"), "%z", &zone);
  const std::time_t latest = Clock::to_time_t(Clock::time_point::max());
  return Clock::from_time_t(std::clamp<std::time_t>(::timegm(&time) - zone.tm_gmtoff, 0, latest));
}

}  // namespace

AwsProfile aws_profile_in(const std::string& credentials, const std::string& config,
                          const std::string& name) {
  AwsProfile profile{name, section_in(credentials, name), section_in(config, "profile " + name)};
  if (name == "default") profile.in_config.merge(section_in(config, name));
  if (const std::string services = profile["services"]; !services.empty())
    profile.in_config.merge(section_in(config, "services " + services));
  return profile;
}

Credential aws_keys_in_section(const Fields& section) {
  return {
      value_of(section, "aws_secret_access_key"), value_of(section, "aws_access_key_id"),
      value_of(section, section.contains("aws_session_token") ? "aws_session_token" : "aws_security_token")};
}

Credential aws_keys_in_json(const std::string& text) {
  const Json fields = json_in(text);
  return {text_at(fields, "SecretAccessKey"), text_at(fields, "AccessKeyId"),
          text_at(fields, fields.contains("Token") ? "Token" : "SessionToken"),
          expiry_at(text_at(fields, "Expiration"))};
}

Credential aws_keys_from_sts(const std::string& text) {
  const pugi::xml_document document = xml_in(text);
  const pugi::xml_node keys = element_in(document, "Credentials");
  return {keys.child_value("SecretAccessKey"), keys.child_value("AccessKeyId"),
          keys.child_value("SessionToken"), expiry_at(keys.child_value("Expiration"))};
}

bool may_be_container_agent(const std::string& url) {
  constexpr std::array kHosts{"localhost", "[::1]", "169.254.170.2", "169.254.170.23", "[fd00:ec2::23]"};
  const std::string host = host_of(url);
  return url.starts_with("https://") || std::ranges::count(kHosts, host) > 0 ||
         (host.starts_with("127.") && host.find_first_not_of("0123456789.") == std::string::npos);
}

Fields google_account_in(const std::string& text) {
  const Json account = json_in(text);
  Fields fields;
  for (const auto& [key, value] : account.items()) {
    if (value.is_string()) fields[key] = value;
  }
  return fields;
}

Credential google_token_in(const std::string& text, Clock::time_point now) {
  constexpr std::int64_t kHour = 3600;
  const Json fields = json_in(text);
  const std::chrono::seconds life(std::min(count_at(fields, "expires_in").value_or(kHour), 24 * kHour));
  return {.secret = text_at(fields, "access_token"), .expiry = now + life};
}

}  // namespace tensorferry::remote
