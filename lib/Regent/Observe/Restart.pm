package Regent::Observe::Restart;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# What happened to a server while it was away.

use Exporter 'import';
use List::UtilsBy 'max_by';
use Regent::Decide::Evidence 'is_durable';
use Regent::Observe::Histories 'outdated_replicas';
use Regent::Position::File qw(file_number position);
use Regent::Util::Async 'value_within';

our @EXPORT_OK = qw(examine_restart examine_primary);

use constant { BINLOG_SECONDS => 1, HOST_SECONDS => 10 };

# Resolves to { crashed, rebooted }; what cannot be told counts as having happened. $before is its row from before,
# and $boot_id its host's. For a server that was durable, neither matters.
async sub examine_restart ($cluster, $row, $before, $boot_id) {
    return {} if $row->{started_at} == ($before->{started_at} // 0) || is_durable($before);
    return {} if await _has_stopped_cleanly($cluster->server($row->{id}), $before);
    my $node = $cluster->node($row->{id});
    my $host = await value_within(HOST_SECONDS, $node->start->then(sub (@) { $node->call('inspect') }));
    return { crashed => 1, rebooted => !$host || $host->{boot_id} ne ($boot_id // '') };
}

# Adds what the primary holds: gtids, position and sizes, which are read after the replicas' so that they cannot be
# behind them; and the replicas that are `outdated`. A binlog that is blocked has no sizes.
async sub examine_primary ($cluster, $snapshot, $primary) {
    my $server  = $cluster->server($primary->{id});
    my $boot_id = ($snapshot->{memory}{processes}{ $primary->{id} } // {})->{boot_id};
    my $sizes   = !$primary->{is_blocked} && await value_within(BINLOG_SECONDS, $server->binlog_sizes);
    my %holding =
        (gtids => await($server->current_gtids), outdated => await outdated_replicas($cluster, $snapshot, $primary));
    return \%holding if !$sizes;

    my $newest  = max_by { file_number($_) } keys %$sizes;
    my $restart = await examine_restart($cluster, $primary, $primary->{remembered} // $primary, $boot_id);
    return { %holding, %$restart, sizes => $sizes, position => position($newest, $sizes->{$newest}) };
}

# Each file since the one that it was last seen to write must have been closed.
async sub _has_stopped_cleanly ($server, $before) {
    my $first = ($before->{binlog} // return 0)->{file};
    my $sizes = (await value_within(BINLOG_SECONDS, $server->binlog_sizes)) // return 0;
    my @files =
        sort { file_number($a) <=> file_number($b) } grep { file_number($_) >= file_number($first) } keys %$sizes;
    pop @files;
    return 0 if !@files || $files[0] ne $first;
    for my $file (@files) {
        return 0 if !await $server->is_closed_file($file, $sizes->{$file});
    }
    return 1;
}

1;
