// All of the library. Every operation is safe to call from several threads at once, and none prints.
#pragma once
#include "tensorferry/check.h"
#include "tensorferry/convert.h"
#include "tensorferry/diff.h"
#include "tensorferry/error.h"
#include "tensorferry/generate.h"
#include "tensorferry/inspect.h"
#include "tensorferry/recipes.h"
#include "tensorferry/verify.h"
