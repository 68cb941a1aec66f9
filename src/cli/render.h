// Formats the reports as text for people. The caller prints their notes.
#pragma once
#include "tensorferry/tensorferry.h"

namespace tensorferry::cli {

[[nodiscard]] std::string render(const InspectReport& report);
[[nodiscard]] std::string render(const StepsReport& report);
[[nodiscard]] std::string render(const ConvertReport& report);
[[nodiscard]] std::string render(const CheckReport& report);
[[nodiscard]] std::string render(const DiffReport& report);
[[nodiscard]] std::string render(const VerifyReport& report);
// Returns only the summary, since the tokens were printed as they were generated.
[[nodiscard]] std::string render(const GenerateReport& report);
[[nodiscard]] std::string render(const std::vector<RecipeInfo>& recipes);

[[nodiscard]] std::string render_arguments(const ConvertReport& report);

}  // namespace tensorferry::cli
