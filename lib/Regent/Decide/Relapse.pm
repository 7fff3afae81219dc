package Regent::Decide::Relapse;

use v5.26;
use warnings;
use experimental 'signatures';

# What a power cut does to a replica's channel.
#
# MariaDB does not sync master.info. A replica that loses power soon after it was moved boots with its former source,
# or with none. This tells such a relapse from a person's work.

use Exporter 'import';
use List::Util qw(all any);
use Regent::Decide::Topology
    qw(has_restarted interim_primaries is_deposed is_receiving is_up other_writers row_of source_of);

our @EXPORT_OK = qw(relapsed_replicas has_torn_relay_log has_failed_to_start);

use constant UNSYNCED_SECONDS => 600;

my %IS_DAMAGE = map { $_ => 1 } 1593, 1594, 1872, 13_117, 13_121, 13_124;

# Relay logs are not synced either. A receiver that has been connected fails for other reasons.
sub has_torn_relay_log ($row) {
    my $channel = $row->{channel} // return 0;
    my @threads = ('applier', $channel->{source_id} ? () : 'receiver');
    return any { $channel->{$_} eq 'stopped' && $IS_DAMAGE{ ($channel->{"${_}_error"} // {})->{code} // 0 } } @threads;
}

# A server that misses a relay log starts neither thread, and shows no error.
sub has_failed_to_start ($row) {
    return 0 if !has_restarted($row) || !$row->{starts_replicating};
    my ($now, $before) = ($row->{channel}, $row->{remembered}{channel});
    return 0 if !$now || !$before;
    return !$now->{source_id} && all { $now->{$_} eq 'stopped' && $before->{$_} ne 'stopped' } qw(receiver applier);
}

# Those that can be pointed at the primary again, as they are remembered.
sub relapsed_replicas ($snapshot, $primary) {
    my @relapsed = grep { $_ != $primary && _has_relapsed($snapshot, $_, $primary) } $snapshot->{servers}->@*;
    return if !@relapsed || other_writers($snapshot, $primary->{id}) || interim_primaries($snapshot, $primary->{id});
    return @relapsed;
}

sub _has_relapsed ($snapshot, $row, $primary) {
    my ($id, $before, $channel) = @$row{qw(id remembered channel)};
    return 0 if !has_restarted($row) || !$row->{locked} || !$row->{read_only} || !($before->{channel} // {})->{by_gtid};
    return 0 if is_deposed($snapshot, $id) || $snapshot->{memory}{behind}{$id} || source_of($row) eq $primary->{id};
    return 0 if $before->{channel}{source} ne $primary->{id};
    return $before->{attached_at} && $before->{clock} < $before->{attached_at} + UNSYNCED_SECONDS if !$channel;

    # One that has not started may still have the primary's last writes in its relay log.
    return 0 if $channel->{receiver} eq 'stopped' && !$channel->{receiver_error};
    my $source = row_of($snapshot, source_of($row));
    return is_up($source) ? $source->{read_only} : is_deposed($snapshot, $source->{id}) && !is_receiving($row);
}

1;
