package Regent::Node::Binlog::Gtid;

use v5.26;
use warnings;
use experimental 'signatures';

# Reads the events that name GTIDs.

use Exporter 'import';
use Regent::Node::Binlog::Event qw(HEADER MARIA_GTID);

our @EXPORT_OK = qw(gtid_of gtids_listed_in);

use constant { MYSQL_GTID => 33, PREVIOUS_GTIDS => 35, TAGGED_GTID => 42, GTID_LIST => 163 };

# For the event that starts a transaction. An anonymous one has none.
sub gtid_of ($event) {
    my ($type, $server_id) = unpack 'x4 C V', $event;
    if ($type == MARIA_GTID) {
        my ($sequence, $domain) = unpack 'x19 Q< V', $event;
        return "$domain-$server_id-$sequence";
    }
    return _tagged(substr $event, HEADER) if $type == TAGGED_GTID;
    return                                if $type != MYSQL_GTID;
    my ($uuid, $number) = unpack 'x20 a16 Q<', $event;
    return _uuid($uuid) . ":$number";
}

# The second event of a file lists all that was logged before it. MySQL's form for tagged GTIDs is not read.
sub gtids_listed_in ($event) {
    my ($type, $body) = unpack 'x4 C x14 a*', $event;
    if ($type == GTID_LIST) {
        my $count = unpack('V', $body) & 0x0fffffff;
        return join ',', map { join '-', unpack 'V V Q<', substr $body, 4 + 16 * $_, 16 } 0 .. $count - 1;
    }
    return if $type != PREVIOUS_GTIDS;
    my ($origins, $rest) = unpack 'Q< a*', $body;
    return if $origins >> 56;
    my @members;
    for (1 .. $origins) {
        (my $uuid, my $ranges, $rest) = unpack 'a16 Q< a*', $rest;
        my @bounds = unpack 'Q<*', substr $rest, 0, 16 * $ranges, '';
        push @members, join ':', _uuid($uuid),
            map { $bounds[2 * $_] . '-' . ($bounds[2 * $_ + 1] - 1) } 0 .. $ranges - 1;
    }
    return join ',', @members;
}

# Three numbers describe the message. Each field follows its own number: flags, UUID, sequence number, tag.
sub _tagged ($body) {
    my $numbers = sub ($count) {
        map { _varying_number(\$body) } 1 .. $count;
    };
    $numbers->(3 + 2 + 1);
    my $uuid = pack 'C*', $numbers->(16);
    my (undef, $doubled, undef, $length) = $numbers->(4);
    return join ':', _uuid($uuid), $length ? substr $body, 0, $length : (), $doubled >> 1;
}

# The ones at the low end of the first byte count the bytes that follow.
sub _varying_number ($text) {
    my $more  = length((unpack('b8', $$text) =~ /\A(1*)/)[0]);
    my $bytes = substr $$text, 0, 1 + $more, '';
    return $more == 8 ? unpack 'x Q<', $bytes : unpack('Q<', $bytes . "\0" x 7) >> 1 + $more;
}

sub _uuid ($bytes) { return join '-', unpack 'H8 H4 H4 H4 H12', $bytes }

1;
