// The signatures and digests that the services ask for, in the spelling that they ask for.
#pragma once
#include "store/remote/credentials.h"
#include "store/remote/http.h"

namespace tensorferry::remote {

// Signs `request` with AWS Signature Version 4. The URL of `request` is escaped, and its query sorted, as
// query_of() does it. The body is left unsigned, unless the request has the header x-amz-content-sha256.
//
// libcurl 7.88 cannot do it for us: it signs the Expect header that it was told not to send, so S3 would
// refuse every upload.
void sign_for_s3(HttpRequest& request, const Credential& keys, const std::string& region,
                 Clock::time_point now);

// Returns a JWT that is signed with RS256, or an empty string if `pem` is not a key.
[[nodiscard]] std::string signed_jwt(const std::string& header, const std::string& claims,
                                     const std::string& pem);

// Returns the bare ETag that S3 gives an object of parts with these bare ETags, or an empty string if they
// are not digests.
[[nodiscard]] std::string multipart_etag(std::span<const std::string> part_etags);

[[nodiscard]] std::string hex_sha256(Bytes content);
[[nodiscard]] std::string base64_md5(Bytes content);
[[nodiscard]] std::string base64_crc32c(Bytes content);

}  // namespace tensorferry::remote
