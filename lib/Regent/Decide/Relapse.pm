package Regent::Decide::Relapse;

use v5.26;
use warnings;
use experimental 'signatures';

# MariaDB does not sync master.info. A replica that loses power soon after it was moved boots with its former source,
# or with none. This tells such a relapse from a person's work.

use Exporter 'import';
use Regent::Decide::Topology
    qw(has_restarted interim_primaries is_deposed is_receiving is_up other_writers row_of source_of);

our @EXPORT_OK = qw(relapsed_replicas);

use constant UNSYNCED_SECONDS => 600;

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
