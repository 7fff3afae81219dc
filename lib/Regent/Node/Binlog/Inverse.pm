package Regent::Node::Binlog::Inverse;

use v5.26;
use warnings;
use experimental 'signatures';

# Turns a row event into the one that takes it back. The row images are moved and never decoded, so every value
# comes back exactly as it was.

use Exporter 'import';
use Regent::Node::Binlog::Event qw(TABLE_MAP whole_event);
use Regent::Node::Binlog::Rows 'rows_event';

our @EXPORT_OK = qw(inverse_of);

# With foreign keys unchecked, the inverse of an insert cannot cascade.
use constant { ENDS_STATEMENT => 1, NO_FOREIGN_KEY_CHECKS => 2 };

my %OPPOSITE = (insert => 'delete', update => 'update', delete => 'insert');

# $change: type, kind and `event` (from rows_of), and `map`, the body of its Table_map. Gives the bytes of a statement
# of its own, for a server that has been given this format description.
sub inverse_of ($change, $format) {
    my @inverse = rows_event(
        @$change{qw(type event)},
        kind  => $OPPOSITE{ $change->{kind} },
        flags => ENDS_STATEMENT | NO_FOREIGN_KEY_CHECKS,
        rows  => [map { [reverse @$_] } reverse $change->{event}{rows}->@*]
    );
    return whole_event(TABLE_MAP, $change->{map}, $format) . whole_event(@inverse, $format);
}

1;
