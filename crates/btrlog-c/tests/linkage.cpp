// The header is C++ too, its names link, and its codes are the exit codes of the command.

#include <btrlog.h>

#include <cstring>

static_assert(BTRLOG_OK == 0 && BTRLOG_ERROR == 1 && BTRLOG_INVALID == 2 && BTRLOG_NOT_FOUND == 3, "");
static_assert(BTRLOG_CONFLICT == 4 && BTRLOG_FENCED == 5 && BTRLOG_UNAVAILABLE == 6 && BTRLOG_TRIMMED == 7, "");
static_assert(BTRLOG_CORRUPT == 8 && BTRLOG_UNAUTHORIZED == 9 && BTRLOG_OVER_LIMIT == 10, "");

int main() { return btrlog_confirm(nullptr) == BTRLOG_INVALID && std::strstr(btrlog_last_error(), "NULL") ? 0 : 1; }
