// The public API. Each operation (check, convert, diff, generate, inspect, steps, verify) has a header with
// its options, its report and one function. options.h holds the options that they share, and error.h the one
// exception type.
//
// Every operation is safe to call from several threads at once, and none prints. A checkpoint is named by a
// path or a URL, and to_json() gives a report as the program's --json does.
//
// Later releases only add to these headers, and add fields at the end of a struct.
#pragma once
#include "tensorferry/check.h"
#include "tensorferry/convert.h"
#include "tensorferry/diff.h"
#include "tensorferry/error.h"
#include "tensorferry/generate.h"
#include "tensorferry/inspect.h"
#include "tensorferry/recipes.h"
#include "tensorferry/steps.h"
#include "tensorferry/verify.h"
