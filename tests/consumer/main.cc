// A user's program, built against the installed package: consumer SOURCE DESTINATION.
#include <tensorferry/convert.h>
#include <tensorferry/error.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  try {
    std::cout << to_json(tensorferry::convert(argv[1], argv[2], {.layout = tensorferry::Layout::kUnscanned}));
  } catch (const tensorferry::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
