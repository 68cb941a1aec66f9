// AWS Signature Version 4. Before release 8.3, libcurl's own gets queries and unsent headers wrong.
#pragma once
#include "store/remote/credentials.h"
#include "store/remote/exchange.h"

namespace tensorferry::remote {

// The URL of `request` is escaped, and its query sorted, as query_of() does it. The body is left unsigned.
void sign_for_s3(Request& request, const Credential& keys, const std::string& region, Clock::time_point now);

}  // namespace tensorferry::remote
