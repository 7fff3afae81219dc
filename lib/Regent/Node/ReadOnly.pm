package Regent::Node::ReadOnly;

use v5.26;
use warnings;
use experimental 'signatures';

# What the value of @@read_only means. It is 0 or 1, but from MariaDB 12 OFF, ON, NO_LOCK or NO_LOCK_NO_ADMIN.

use Exporter 'import';

our @EXPORT_OK = 'means_read_only';

# A value that is not known proves no fence, so it counts as writable.
sub means_read_only ($value) { return $value =~ /\A(?:1|ON|NO_LOCK|NO_LOCK_NO_ADMIN)\z/ ? 1 : 0 }

1;
