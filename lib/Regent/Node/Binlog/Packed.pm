package Regent::Node::Binlog::Packed;

use v5.26;
use warnings;
use experimental 'signatures';

# The layout of compressed events. MariaDB compresses the end of one event with zlib, and MySQL a whole transaction
# with zstd. A body is an event without its header and checksum.

use Compress::Zlib 'uncompress';
use Exporter 'import';
use Regent::Node::Binlog::Event qw(HEADER QUERY);
use Regent::Node::Binlog::Rows  qw(kind_of packed_number);
use Regent::Util::Error 'fail';

our @EXPORT_OK = qw(PAYLOAD text_start inflated payload_of events_in);

use constant { PAYLOAD => 40, NOT_COMPRESSED => 255 };

my %PLAIN = (165 => QUERY, 166 => 23, 167 => 24, 168 => 25, 169 => 30, 170 => 31, 171 => 32);

# The type and body that a MariaDB event would have had without compression. Any other is given back as it is.
sub inflated ($type, $body) {
    my $plain = $PLAIN{$type} // return ($type, $body);
    my $start = $plain == QUERY ? text_start($body) : _rows_start($plain, $body);
    my $data  = substr $body, $start + 1 + (ord(substr $body, $start) & 7);
    my $bytes = uncompress($data) // fail(corrupt => 'a compressed event is damaged');
    return ($plain, substr($body, 0, $start) . $bytes);
}

# Gives { bytes, is_zstd, size }, where the size is that of the events inside.
sub payload_of ($body) {
    my @field;
    while (my $number = packed_number(\$body)) {
        my $value = substr $body, 0, packed_number(\$body), '';
        $field[$number] = packed_number(\$value);
    }
    return { bytes => $body, is_zstd => $field[2] != NOT_COMPRESSED, size => $field[3] // length $body };
}

# For a payload that has been unpacked: each event's type and body. They have no checksums.
sub events_in ($bytes) {
    my @events;
    while (length $bytes) {
        my ($type, $length) = unpack 'x4 C x4 V', pack 'a19', $bytes;
        fail(corrupt => 'a compressed transaction is damaged') if $length < HEADER || $length > length $bytes;
        push @events, [$type, substr substr($bytes, 0, $length, ''), HEADER];
    }
    return @events;
}

# Where the statement begins in the body of a Query event.
sub text_start ($body) {
    my ($schema_length, $status_length) = unpack 'x8 C x2 v', $body;
    return 13 + $status_length + $schema_length + 1;
}

sub _rows_start ($type, $body) {
    my $rest   = substr $body, 8 + ($type >= 30 ? unpack 'x8 v', $body : 0);
    my $bitmap = (packed_number(\$rest) + 7) >> 3;
    return length($body) - length($rest) + $bitmap * (kind_of($type) eq 'update' ? 2 : 1);
}

1;
