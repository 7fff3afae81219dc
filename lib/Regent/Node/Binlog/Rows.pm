package Regent::Node::Binlog::Rows;

use v5.26;
use warnings;
use experimental 'signatures';

# The layout of Table_map and row events. A body is an event without its header and checksum. An image is one row,
# before or after a change: { bytes, values }, where a value is a column's bytes, without any length before them.

use Exporter 'import';
use List::Util 'sum0';
use Regent::Util::Error 'fail';

our @EXPORT_OK = qw(kind_of table_map rows_of rows_event packed_number decimal_length);

my %FIXED =
    (1 => 1, 2 => 2, 3 => 4, 4 => 4, 5 => 8, 7 => 4, 8 => 8, 9 => 3, 10 => 3, 11 => 3, 12 => 8, 13 => 1, 14 => 3);
my %TIMED   = (17 => 4, 18 => 5, 19 => 3);
my %IS_BLOB = map { $_ => 1 } 140, 242, 245, 252, 255;
my %META = ((map { $_ => 1 } 4, 5, keys %TIMED, keys %IS_BLOB), map { $_ => 2 } 15, 16, 141, 246, 247, 248, 253, 254);

my @KINDS = qw(insert update delete);

# The first of three types, one for each kind. Version 2 has room for more in its header.
use constant { VERSION_1 => 23, VERSION_2 => 30 };

sub kind_of ($type) {
    my $first = $type >= VERSION_2 ? VERSION_2 : VERSION_1;
    return $type >= $first ? $KINDS[$type - $first] : undef;
}

# Returns the table's id, and its description. A column is its type, followed by that type's metadata.
sub table_map ($body) {
    my ($id, $schema, $name, $rest) = unpack 'a6 x2 C/a x C/a x a*', $body;
    my @types   = unpack 'C*', _take(\$rest, packed_number(\$rest));
    my $meta    = _take(\$rest, packed_number(\$rest));
    my @columns = map { [$_, unpack 'C*', _take(\$meta, $META{$_} // 0)] } @types;
    return ($id, { schema => $schema, name => $name, columns => \@columns });
}

# Gives { table_id, shape, is_full, rows }. A row is a list of images: two for an update, else one.
sub rows_of ($type, $body, $table) {
    my $table_id = substr $body, 0, 6;
    _take(\$body, 8 + ($type >= VERSION_2 ? unpack 'x8 v', $body : 0));
    my $whole   = $body;
    my $count   = packed_number(\$body);
    my @bitmaps = map { _take(\$body, ($count + 7) >> 3) } 0 .. (kind_of($type) eq 'update' ? 1 : 0);
    my $shape   = substr $whole, 0, length($whole) - length $body;
    my @present = map { _numbers_in($_, $count) } @bitmaps;

    my @rows;
    push @rows, [map { _image(\$body, $_, $table->{columns}) } @present] while length $body;
    my $is_full = !grep { @$_ != $table->{columns}->@* } @present;
    return { table_id => $table_id, shape => $shape, is_full => $is_full, rows => \@rows };
}

# The type and body of an event that is like one which was read, but has another kind, other flags and other rows.
sub rows_event ($model_type, $model, %own) {
    my ($offset) = grep { $KINDS[$_] eq $own{kind} } 0 .. $#KINDS;
    my $is_new   = $model_type >= VERSION_2;
    my $header   = $model->{table_id} . pack('v', $own{flags}) . ($is_new ? pack 'v', 2 : '');
    my $images   = join '', map { $_->{bytes} } map { @$_ } $own{rows}->@*;
    return (($is_new ? VERSION_2 : VERSION_1) + $offset, $header . $model->{shape} . $images);
}

# Takes it off the front of a string.
sub packed_number ($text) {
    my $first = ord _take($text, 1);
    return $first if $first < 251;
    return unpack 'Q<', _take($text, $first == 252 ? 2 : $first == 253 ? 3 : 8) . "\0" x 8;
}

sub decimal_length ($digits) { return 4 * int($digits / 9) + (0, 1, 1, 2, 2, 3, 3, 4, 4)[$digits % 9] }

sub _numbers_in ($bitmap, $count) {
    return [grep { vec $bitmap, $_, 1 } 0 .. $count - 1];
}

sub _image ($body, $present, $columns) {
    fail(corrupt => 'a row image has no columns') if !@$present;
    my $bytes = my $nulls = _take($body, (@$present + 7) >> 3);
    my @values;
    for my $number (map { $present->[$_] } grep { !vec $nulls, $_, 1 } 0 .. $#$present) {
        my $column = $columns->[$number] // fail(corrupt => 'a row image has more columns than its table');
        my $prefix = _take($body, _prefix_length(@$column));
        $values[$number] = _take($body, length $prefix ? unpack 'V', "$prefix\0\0\0" : _length(@$column));
        $bytes .= $prefix . $values[$number];
    }
    return { bytes => $bytes, values => \@values };
}

# CHAR, ENUM and SET share a type; two bits of the first metadata byte extend the length.
sub _prefix_length ($type, @meta) {
    return $meta[0]         if $IS_BLOB{$type};
    return $meta[1] ? 2 : 1 if $type == 15  || $type == 253    || $type == 141;
    return 0                if $type != 254 || $meta[0] == 247 || $meta[0] == 248;
    return ($meta[0] & 0x30) == 0x30 ? 1 : 2;
}

sub _length ($type, @meta) {
    return $FIXED{$type} if $FIXED{$type};
    return $TIMED{$type} + (($meta[0] + 1) >> 1) if $TIMED{$type};
    return $meta[1] + ($meta[0] ? 1 : 0) if $type == 16;
    return $meta[1] if $type == 254;
    return sum0 map { decimal_length($_) } $meta[0] - $meta[1], $meta[1] if $type == 246;
    return fail(corrupt => "a row has the unknown column type $type");
}

sub _take ($text, $length) {
    fail(corrupt => 'a row event is shorter than its columns say') if length $$text < $length;
    return substr $$text, 0, $length, '';
}

1;
