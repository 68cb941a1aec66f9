// What is read from the services' URLs, answers and files, and how requests wait.
#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <latch>
#include <thread>

#include "core/error.h"
#include "core/parallel.h"
#include "core/stop.h"
#include "store/remote/answers.h"
#include "store/remote/at_exit.h"
#include "store/remote/credential_formats.h"
#include "store/remote/fork_guard.h"
#include "store/remote/retries.h"
#include "store/remote/waits.h"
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

// On loopback, it answers each request with a body of `spaces` spaces, `gap` apart.
class DrippingServer {
 public:
  DrippingServer(int spaces, std::chrono::milliseconds gap) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    EXPECT_TRUE(::bind(socket_, generic, length) == 0 && ::listen(socket_, 8) == 0 &&
                ::getsockname(socket_, generic, &length) == 0);
    url = fmt::format("http://127.0.0.1:{}/", ntohs(address.sin_port));
    thread_ = std::thread([this, spaces, gap] {
      const std::string head = fmt::format("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", spaces);
      for (int client = 0; (client = ::accept(socket_, nullptr, nullptr)) >= 0; ::close(client)) {
        std::array<char, 4096> request;
        ::recv(client, request.data(), request.size(), 0);
        ::send(client, head.data(), head.size(), MSG_NOSIGNAL);
        for (int i = 0; i < spaces; ++i) {
          std::this_thread::sleep_for(gap);
          ::send(client, " ", 1, MSG_NOSIGNAL);
        }
      }
    });
  }

  ~DrippingServer() {
    ::shutdown(socket_, SHUT_RDWR);
    thread_.join();
    ::close(socket_);
  }

  std::string url;

 private:
  int socket_ = ::socket(AF_INET, SOCK_STREAM, 0);
  std::thread thread_;
};

TEST(Service, TakesASpaceNowAndThenForNoSilence) {
  const DrippingServer server(2, std::chrono::milliseconds(1100));
  Service service({.is_nearby = true, .longest_silence = std::chrono::seconds(2)});
  EXPECT_EQ(service.call("read", "it", {.url = server.url}).body, "  ");
  const Route impatient{.is_nearby = true, .longest_silence = {}};
  EXPECT_THROW(std::ignore = HttpCall({.url = server.url}, impatient).take(), Setback);
}

// Returns how long a request is tried that always fails so.
std::chrono::seconds patience_with(const Setback& setback, std::optional<std::int64_t> most_attempts = {}) {
  Retries retries(most_attempts);
  std::chrono::milliseconds elapsed{};
  while (const auto pause = retries.pause_after(setback, elapsed, true)) elapsed += *pause;
  return std::chrono::duration_cast<std::chrono::seconds>(elapsed);
}

TEST(Retries, WaitOutThrottlingForTenMinutesAndAFaultForOne) {
  const Setback throttled("slow down", {}, true);
  EXPECT_GE(patience_with(throttled).count(), 600);
  EXPECT_LE(patience_with(throttled).count(), 610);
  EXPECT_LE(patience_with(Setback("broken")).count(), 63);
  EXPECT_EQ(patience_with(throttled, 3).count(), 0);
}

TEST(Retries, AFaultAfterLongThrottlingIsStillTriedAgain) {
  Retries retries({});
  for (int i = 0; i < 50; ++i) ASSERT_TRUE(retries.pause_after(Setback("slow down", {}, true), {}, true));
  EXPECT_TRUE(retries.pause_after(Setback("broken"), std::chrono::minutes(8), true));
}

TEST(Refusal, TellsThrottlingFromAFault) {
  EXPECT_TRUE(refusal_in({429}).is_throttling);
  EXPECT_TRUE(refusal_in({503, {}, "<Error><Code>SlowDown</Code></Error>"}).is_throttling);
  EXPECT_FALSE(refusal_in({500}).is_throttling);
}

TEST(StallWatch, FollowsTheLinkAndNotTheStalls) {
  using std::chrono::seconds;
  StallWatch watch;
  for (int i = 0; i < 32; ++i) watch.note(StallWatch::Kind::kRead, seconds(i % 8 == 0 ? 50 : 0));
  EXPECT_EQ(watch.threshold(StallWatch::Kind::kRead), seconds(2));
  for (int i = 0; i < 16; ++i) watch.note(StallWatch::Kind::kRead, seconds(3));
  EXPECT_EQ(watch.threshold(StallWatch::Kind::kRead), seconds(12));
  EXPECT_EQ(watch.threshold(StallWatch::Kind::kWrite), seconds(5));
}

TEST(StallWatch, AllowsFewRacesAtOnce) {
  StallWatch watch;
  const auto now = std::chrono::steady_clock::now();
  int races = 0;
  for (int i = 0; i < 100; ++i) races += watch.may_race(now) ? 1 : 0;
  EXPECT_EQ(races, 8);
  EXPECT_TRUE(watch.may_race(now + std::chrono::seconds(2)));
}

TEST(Service, TellsOfAPauseThatAServerAsksFor) {
  static std::string told;
  static std::atomic<bool> stop;
  stop = false;
  watch_pauses([](const std::string& message) {
    told = message;
    stop = true;
  });
  const AtExit unwatch([] { watch_pauses(nullptr); });
  const StopScope scope(&stop);
  const auto limited = [] { throw Setback("the server answers 429", std::chrono::seconds(200)); };
  EXPECT_EQ(error_of([&] { Service({.is_nearby = true}).persist("read", "hf://a/b", limited); }),
            "interrupted");
  EXPECT_EQ(told, "hf://a/b: the server answers 429; waiting 200 seconds, as it asks");
}

TEST(Service, CleansUpAfterAStopOnlyUntilThatFailsOnce) {
  for (const bool is_stopped : {false, true}) {
    const std::atomic<bool> stop = is_stopped;
    const StopScope scope(&stop);
    Service service;
    std::atomic<int> attempts = 0;
    const auto request = [&](bool works) {
      return error_of([&] {
        service.persist("remove", "it", [&] {
          ++attempts;
          if (!works) throw Setback("no answer");
        });
      });
    };
    std::ignore = error_of([&] {
      const AtExit clean_up([&] {
        EXPECT_EQ(request(true), "(no error)");
        EXPECT_NE(request(false), "(no error)");
        attempts = 0;
        parallel_for(8, 8, [&](std::size_t) { std::ignore = request(true); });
      });
      throw interruption();
    });
    EXPECT_EQ(attempts, is_stopped ? 0 : 8);
  }
}

TEST(Credentials, AStopEndsTheWaitForAnotherJobsFetch) {
  std::latch fetching(1);
  std::latch over(1);
  Credentials credentials("", [&] {
    fetching.count_down();
    over.wait();
    return Credential();
  });
  const std::jthread other([&] { std::ignore = credentials.get(); });
  fetching.wait();
  const std::atomic<bool> stop = true;
  const StopScope scope(&stop);
  EXPECT_EQ(error_of([&] { std::ignore = credentials.get(); }), "interrupted");
  over.count_down();
}

TEST(ForkGuard, MakesAForkWaitAndIsFreeInTheChild) {
  std::latch guarded(1);
  std::atomic<bool> is_inside = true;
  const std::jthread other([&] {
    const ForkGuard guard;
    guarded.count_down();
    std::this_thread::sleep_for(kWaitSlice);
    const ForkGuard nested;
    is_inside = false;
  });
  guarded.wait();
  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(120);
    const ForkGuard guard;
    // ThreadSanitizer cannot follow a lock or a thread across a fork, and would change an exit status.
    ::raise(is_inside ? SIGABRT : SIGKILL);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, SIGKILL);
}

}  // namespace
}  // namespace tensorferry::remote
