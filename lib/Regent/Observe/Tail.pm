package Regent::Observe::Tail;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Reads the kept copy of the transactions that only one server has.
#
# A transaction is { gtid, start, time, origin, changes, obstacle }; the obstacle is why it cannot be inverted.
# A change is one row event: { table, kind, count, type, body, map }.

use Exporter 'import';
use Path::Tiny                  ();
use Regent::Node::Binlog::Event qw(HEADER QUERY ROTATE FORMAT TABLE_MAP has_checksums rotate_target starts_transaction);
use Regent::Node::Binlog::File;
use Regent::Node::Binlog::Gtid 'gtid_of';
use Regent::Node::Binlog::Packed qw(PAYLOAD events_in inflated payload_of text_start);
use Regent::Node::Binlog::Rows   qw(kind_of rows_of table_map);
use Regent::Position::File 'position';
use Regent::Util::Async qw(delay now);
use Regent::Util::Error qw(error_kind error_text fail without_passwords);
use Regent::Util::Program 'output_of';

our @EXPORT_OK = qw(read_tail parsed pacer);

use constant { MOST_MB => 128, UNPACK_SECONDS => 60, TURN_SECONDS => 0.02, QUOTED => 60 };

# Xid, Ignorable, Rows_query and Annotate_rows change nothing.
my %IS_HARMLESS = map { $_ => 1 } 16, 28, 29, 160;
my %OBSTACLE    = (38 => 'is an XA transaction', 39 => 'has a partial update of JSON (binlog_row_value_options)');

# Resolves to { format, transactions }. $check dies if the reading is to stop.
async sub read_tail ($path, $check) {
    my $pace = pacer($check);
    my $tail = await _split($path, $pace);
    await _unpack_payloads(map { $_->{payload} // () } $tail->{transactions}->@*);
    for my $transaction ($tail->{transactions}->@*) {
        my ($payload, $events) = delete @$transaction{qw(payload events)};
        my %maps;
        my @events = (@$events, $payload ? events_in($payload->{bytes}) : ());
        for my $event (@events) {
            _take_in($transaction, \%maps, @$event);
            await $pace->();
        }
    }
    return $tail;
}

# Rows take many times their size in memory, so they are parsed only when they are needed.
sub parsed ($change) { return rows_of(@$change{qw(type body table)}) }

# For long work in the watcher's process, which must go on watching the primary.
sub pacer ($check) {
    my $rested_at = now;
    return sub () {
        $check->();
        return Future->done if now < $rested_at + TURN_SECONDS;
        return delay(0.001)->on_done(sub (@) { $rested_at = now });
    };
}

async sub _split ($path, $pace) {
    my $file = Regent::Node::Binlog::File->new($path);
    my ($event, $size) = ($file->first_event, $file->size);
    my ($format, $log, @transactions);
    while ($event) {
        _check_size($size);
        my ($type, $bytes) = ($event->{type}, $file->whole($event));
        $format = $bytes if $type == FORMAT;
        $file->damaged($event->{offset}, 'a checksum does not match')
            if has_checksums($format) && !$file->checksum_matches($event);
        my $body = substr $bytes, HEADER, has_checksums($format) ? -4 : length $bytes;

        if    ($type == ROTATE)           { $log = rotate_target($bytes)->{file} }
        elsif (starts_transaction($type)) { push @transactions, _begun($event, $bytes, $log) }
        elsif ($type == PAYLOAD)          { $size += ($transactions[-1]{payload} = payload_of($body))->{size} }
        elsif ($type != FORMAT) {
            my ($plain_type, $plain_body) = inflated($type, $body);
            $size += length($plain_body) - length $body;
            push $transactions[-1]{events}->@*, [$plain_type, $plain_body];
        }
        $event = $file->event_at($event->{offset} + $event->{length});
        await $pace->();
    }
    _check_size($size);
    return { format => $format, transactions => \@transactions };
}

sub _check_size ($bytes) {
    return $bytes <= MOST_MB * 2**20 || fail(unreadable => 'they are more than ' . MOST_MB . ' MB');
}

sub _begun ($event, $bytes, $log) {
    return {
        gtid    => scalar gtid_of($bytes),
        start   => position($log, $event->{end} - $event->{length}),
        time    => unpack('V', $bytes),
        origin  => $event->{server_id},
        events  => [],
        changes => [],
    };
}

# All in one run of the program. Debian packages no Perl module for zstd.
async sub _unpack_payloads (@payloads) {
    my @packed = grep { $_->{is_zstd} } @payloads or return;
    my $file   = Path::Tiny->tempfile('regent-XXXXXX');
    $file->append_raw(map { $_->{bytes} } @packed);
    my $plain = eval {
        await output_of(
            name       => 'zstd',
            command    => [qw(zstd --decompress --stdout --quiet), "$file"],
            seconds    => UNPACK_SECONDS,
            most_bytes => MOST_MB * 2**20
        );
    } // fail(unreadable => "they are compressed, and $@. Install zstd on the manager");
    $_->{bytes} = substr $plain, 0, $_->{size}, '' for @packed;
    return;
}

sub _take_in ($transaction, $maps, $type, $body) {
    return if $IS_HARMLESS{$type} || $transaction->{obstacle};
    return $transaction->{obstacle} = _statement_obstacle(substr $body, text_start($body)) if $type == QUERY;
    return $transaction->{obstacle} = $OBSTACLE{$type} // 'is logged as a statement (binlog_format)'
        if $type != TABLE_MAP && !kind_of($type);

    my $obstacle = eval { $type == TABLE_MAP ? _map($maps, $body) : _change($transaction, $maps, $type, $body) };
    die $@ if $@ && error_kind($@) ne 'corrupt';
    return $transaction->{obstacle} = $@ ? 'cannot be read: ' . error_text($@) : $obstacle;
}

sub _statement_obstacle ($text) {
    return                                            if $text =~ /\A(?:BEGIN\z|COMMIT\z|SAVEPOINT )/;
    return 'is an XA transaction'                     if $text =~ /\AXA /;
    return 'changed a table that has no transactions' if $text =~ /\AROLLBACK/;
    my $start = substr without_passwords($text) =~ s/\s+/ /gr, 0, QUOTED;
    return "is DDL, or is logged as a statement ($start)";
}

sub _map ($maps, $body) {
    my ($id, $table) = table_map($body);
    $maps->{$id} = { table => $table, map => $body };
    return;
}

sub _change ($transaction, $maps, $type, $body) {
    my $map    = $maps->{ substr $body, 0, 6 } // fail(corrupt => 'a row event names no table');
    my $change = { %$map, type => $type, body => $body, kind => kind_of($type) };
    my $event  = parsed($change);
    return "has only some columns of $map->{table}{schema}.$map->{table}{name} (binlog_row_image)"
        if !$event->{is_full};
    push $transaction->{changes}->@*, { %$change, count => scalar $event->{rows}->@* } if $event->{rows}->@*;
    return;
}

1;
