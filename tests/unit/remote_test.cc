// What is read from the services' URLs, answers and files. No request is made.
#include <gtest/gtest.h>

#include "store/remote/answers.h"
#include "store/remote/credential_formats.h"
#include "trees.h"

namespace tensorferry::remote {
namespace {

TEST(HubUrl, MayNameTheKindOfItsRepository) {
  const StoreUrl url = parse_store_url("hf://models/org/model@refs/pr/7//inner/").value_or(StoreUrl());
  EXPECT_EQ(url.name + " " + url.revision + " " + url.path,
            "org/model refs/pr/7 hf://org/model@refs/pr/7/inner");
}

TEST(S3Listing, AKeyIsUnescapedWhole) {
  const std::string body =
      "<ListBucketResult><EncodingType>url</EncodingType>"
      "<Contents><Key>a+b%2B%00c</Key><Size>5</Size></Contents></ListBucketResult>";
  EXPECT_EQ(s3_objects({200, {}, body}).objects.at(0).key, std::string("a b+\0c", 6));
}

TEST(Pages, AListWithNoEndIsRefused) {
  Pages pages("s3://bucket");
  const std::string error = error_of([&] {
    for (int i = 0; i <= 10'000; ++i) std::ignore = pages.goes_on(std::to_string(i));
  });
  EXPECT_EQ(error, "cannot list s3://bucket: it is longer than the limit of 10,000 pages");
}

TEST(AwsProfile, IsReadAsTheAwsToolsReadIt) {
  const std::string config =
      "[profile other]\nregion = other\n"
      "[profile  \"my lab\"]\r\n  Region: eu-west-3\r\n  # note\n  services = own\n  s3 =\n    "
      "addressing_style = path\n"
      "  aws_session_token = stale\n"
      "[services own]\ns3 =\n  endpoint_url = http://host:9000\n";
  const AwsProfile profile = aws_profile_in("[my lab]\naws_access_key_id=id", config, "my lab");
  EXPECT_EQ(profile["region"], "eu-west-3");
  EXPECT_EQ(profile["s3.addressing_style"], "path");
  EXPECT_EQ(profile["s3.endpoint_url"], "http://host:9000");
  EXPECT_EQ(aws_keys_in_section(profile.in_credentials), (Credential{.key_id = "id"}));
}

TEST(AwsKeys, ExpireAtTheirTimeInItsZone) {
  const Credential keys = aws_keys_in_json(R"({"Expiration": "1970-01-02T01:00:00.5+01:00"})");
  EXPECT_EQ(Clock::to_time_t(keys.expiry), 86'400);
}

TEST(ContainerAgent, IsOnThisMachineOrBehindTls) {
  for (const char* url : {"http://127.0.0.2:80/a", "http://[::1]/a", "https://agent.invalid/a"})
    EXPECT_TRUE(may_be_container_agent(url)) << url;
  for (const char* url :
       {"http://agent.invalid/a", "http://127.0.0.1.invalid/a", "http://localhost@agent.invalid/"})
    EXPECT_FALSE(may_be_container_agent(url)) << url;
}

}  // namespace
}  // namespace tensorferry::remote
