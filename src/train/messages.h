// Encodes what the processes of a job tell each other: numbers, strings, and tuples and containers of them.
#pragma once
#include <nlohmann/json.hpp>
#include <string>

namespace tensorferry {

// A part of a message that is not text, such as another message.
struct Binary {
  std::string bytes;

  friend void to_json(nlohmann::json& json, const Binary& binary) {
    json = nlohmann::json::binary({binary.bytes.begin(), binary.bytes.end()});
  }
  friend void from_json(const nlohmann::json& json, Binary& binary) {
    binary.bytes.assign(json.get_binary().begin(), json.get_binary().end());
  }
};

template <class Message>
[[nodiscard]] std::string pack(const Message& message) {
  std::string bytes;
  nlohmann::json::to_cbor(nlohmann::json(message), bytes);
  return bytes;
}

template <class Message>
[[nodiscard]] Message unpack(const std::string& bytes) {
  return nlohmann::json::from_cbor(bytes).get<Message>();
}

}  // namespace tensorferry
