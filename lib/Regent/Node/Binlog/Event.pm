package Regent::Node::Binlog::Event;

use v5.26;
use warnings;
use experimental 'signatures';

# The layout of binary log events, as far as Regent needs it. A header is: timestamp (4 bytes), type (1),
# server id (4), length (4), end position in the source's binlog (4), flags (2).

use Exporter 'import';
use Regent::Node::Crc32 'crc32';
use Regent::Position::File 'position';
use Regent::Util::Error 'fail';

use constant {
    MAGIC      => "\xfebin",
    HEADER     => 19,
    QUERY      => 2,
    STOP       => 3,
    ROTATE     => 4,
    FORMAT     => 15,
    TABLE_MAP  => 19,
    INCIDENT   => 26,
    MARIA_GTID => 162,
    ENCRYPTION => 164,
    ARTIFICIAL => 0x20,
};

our @EXPORT_OK = qw(
    MAGIC HEADER QUERY STOP ROTATE FORMAT TABLE_MAP INCIDENT MARIA_GTID ENCRYPTION
    starts_transaction is_bookkeeping has_checksums neutral_format rotate_event rotate_target whole_event
);

my %STARTS = map { $_ => 1 } 33, 34, 42, MARIA_GTID;    # GTID, anonymous GTID, tagged GTID

# Besides the named ones: heartbeats, Previous_gtids, Binlog_checkpoint and Gtid_list.
my %BOOKKEEPING = map { $_ => 1 } STOP, ROTATE, FORMAT, 27, 41, 35, 161, 163;

sub starts_transaction ($type) { return $STARTS{$type} }
sub is_bookkeeping     ($type) { return $BOOKKEEPING{$type} }

sub has_checksums ($format) { return substr($format, -5, 1) eq "\1" }

# A format description that neither moves a replica's position nor makes it drop its temporary tables.
sub neutral_format ($format, $end = 0) {
    my $body = substr $format, 0, -4;
    substr $body, 13, 6, pack 'V v', $end, 0;    # end position and flags
    substr $body, HEADER + 52, 4, "\0" x 4;      # time of the server's start
    return $body . pack 'V', crc32($body);
}

sub rotate_event ($target, $server_id, $checksum, $end = 0) {
    my $body  = pack('Q<', $target->{pos}) . $target->{file};
    my $size  = HEADER + length($body) + ($checksum ? 4 : 0);
    my $event = pack('V C V V V v', 0, ROTATE, $server_id, $size, $end, ARTIFICIAL) . $body;
    return $checksum ? $event . pack('V', crc32($event)) : $event;
}

# An event that has no place in any log, as the server with this format description would write it.
sub whole_event ($type, $body, $format) {
    my $size  = HEADER + length($body) + (has_checksums($format) ? 4 : 0);
    my $event = pack('V C V V V v', time, $type, unpack('x5 V', $format), $size, 0, 0) . $body;
    return has_checksums($format) ? $event . pack('V', crc32($event)) : $event;
}

# In a relay log a Rotate may follow the checksum setting of either server, so the event itself decides.
sub rotate_target ($event) {
    my $body = substr $event, 0, -4;
    $body = $event if pack('V', crc32($body)) ne substr $event, -4;
    my ($pos, $file) = unpack 'x19 Q< a*', $body;
    fail(corrupt => 'a Rotate event names no log file') if ($file // '') !~ /\A[^\0]+\.\d+\z/a;
    return position($file, $pos);
}

1;
