// The header is C++ too, its names link, its codes are the exit codes of the command, and its structs stay put.

#include <btrlog.h>

#include <cstring>

static_assert(BTRLOG_OK == 0 && BTRLOG_ERROR == 1 && BTRLOG_INVALID == 2 && BTRLOG_NOT_FOUND == 3, "");
static_assert(BTRLOG_CONFLICT == 4 && BTRLOG_FENCED == 5 && BTRLOG_UNAVAILABLE == 6 && BTRLOG_TRIMMED == 7, "");
static_assert(BTRLOG_CORRUPT == 8 && BTRLOG_UNAUTHORIZED == 9 && BTRLOG_OVER_LIMIT == 10, "");

// Programs that are built already have these offsets in them. The last two structs may only grow at their end.
#define AT(type, field, offset) static_assert(sizeof(void *) != 8 || offsetof(type, field) == offset, #field)
static_assert(sizeof(void *) != 8 || (sizeof(btrlog_header) == 32 && sizeof(btrlog_new_record) == 40), "");
AT(btrlog_header, value, 16);
AT(btrlog_new_record, headers, 16);
AT(btrlog_new_record, time_us, 32);
AT(btrlog_record, headers, 24);
AT(btrlog_record, ends_batch, 56);
AT(btrlog_log_info, mode, 56);
AT(btrlog_log_info, blocking_hold, 160);

int main() { return btrlog_confirm(nullptr) == BTRLOG_INVALID && std::strstr(btrlog_last_error(), "NULL") ? 0 : 1; }
