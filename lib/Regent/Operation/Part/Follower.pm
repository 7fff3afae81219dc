package Regent::Operation::Part::Follower;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Moves one replica from the old primary to the new one.

use Exporter 'import';
use Regent::Decide::Failover 'holders_of_more';
use Regent::Operation::Part::Feed 'feed';
use Regent::Operation::Part::Replica;
use Regent::Position::File qw(compare_positions position_text reaches);
use Regent::Util::Async    qw(now poll);
use Regent::Util::Error 'fail';

our @EXPORT_OK = qw(follow move_up points_at);

use constant STILL_SECONDS => 10;

# By the record of the promotion. Fails with `deferred` for a replica that only needs more time; it is tried again later.
async sub follow ($replica, $rescue, %limit) {
    my ($record, $server) = ($rescue->record, $replica->server);
    my $winner  = $replica->cluster->server($record->{winner})->config;
    my $by_gtid = $replica->saved->{by_gtid};
    my $row     = await _look($replica);
    my $channel = $row->{channel};
    return await $replica->start($record->{winner}) if points_at($channel, $winner);

    my $error = $channel->{applier} eq 'stopped' && $channel->{applier_error};
    fail(applier => "its applier stopped with error $error->{code}: $error->{text}")
        if $error && !$limit{retry_applier};

    my $must_drain =
           Regent::Operation::Part::Replica::is_stuck_on_fragments($row)
        && $replica->held
        && ((await $replica->goal) // {})->{fragment};
    if ($by_gtid && $record->{winner_logs_updates}) {
        await $replica->drain(await($replica->goal), %limit) if $must_drain && !$channel->{delay};
        await $server->stop_replication($channel);
        _refuse_if_ahead(await(_look($replica)), $replica->saved, $record);
    }
    else { await _bring_level($replica, $rescue, $channel, %limit) }
    return await $replica->attach(
        $record->{winner}, { drained => 1 },
        by_gtid  => $by_gtid,
        position => $record->{position}
    );
}

# For a replica without GTIDs whose source, $middle, now replicates from the primary itself. While the applier of
# $middle stands still, the end of its binlog and its place in the primary's are the same point in history.
# $on_hold is awaited before any thread is stopped.
async sub move_up ($replica, $middle, $primary, $on_hold, %limit) {
    await $replica->start($middle->id);
    await _reach($middle,  executed => (await $primary->progress)->{binlog},        %limit);
    await _reach($replica, executed => (await $middle->server->progress)->{binlog}, %limit);

    await $on_hold->();
    await $middle->server->stop_applier($middle->saved);
    my $before = await $middle->channel;
    my $end    = (await $middle->server->progress)->{binlog};
    await _reach($replica, received => $end, %limit, patience => STILL_SECONDS);
    await $replica->freeze(await $replica->channel);
    my $after = await $middle->channel;
    fail(deferred => $middle->id . ' did not stand still')
        if (
        grep { $_->{applier} ne 'stopped' || $_->{applier_error} || $_->{source_id} != $middle->saved->{source_id} }
        $before, $after
        )
        || !$before->{executed}
        || compare_positions($before->{executed},                   $after->{executed})
        || compare_positions((await $replica->channel)->{received}, $end);

    await $middle->server->start_applier($after);
    await $replica->drain({ whole => $end }, %limit);
    return await $replica->attach($primary->id, { drained => 1 }, position => $before->{executed});
}

async sub _reach ($replica, $what, $goal, %limit) {
    my $is_there = async sub {
        $limit{check}->();
        my $channel = await $replica->channel;
        fail(replication => $replica->id . ' has stopped replicating')
            if grep { $_ eq 'stopped' } @$channel{qw(receiver applier)};
        return reaches($channel->{$what}, $goal);
    };
    await poll($limit{patience}, $is_there) or fail(deferred => $replica->id . ' has not caught up');
    return;
}

async sub _bring_level ($replica, $rescue, $channel, %limit) {
    my $record = $rescue->record;
    _refuse_if_beyond($channel->{executed}, $record);
    if (!$replica->has_goal || $channel->{receiver} ne 'stopped') {
        await $replica->freeze($channel, source_hangs => 1);
        $replica->hold(await _look($replica));
    }
    my $goal = await $replica->goal;
    _refuse_if_beyond($goal->{whole}, $record) if $goal;

    # Collected before the wait, while the donors' logs are still held.
    my $extracts = $goal && await $rescue->extracts_from($goal->{whole});
    my $delayed  = $channel->{delay};
    my $started  = now;
    my %wait     = (
        %limit,
        check => sub {
            $limit{check}->();
            fail(deferred => "it is delayed by $delayed s, and is attached when it has caught up")
                if $delayed && now - $started > 1;
        }
    );
    $channel = await $replica->drain($goal, %wait);
    _refuse_if_beyond($channel->{executed}, $record);
    $extracts //= await $rescue->extracts_from($channel->{executed});

    my $fed = await feed($replica, $channel, $extracts);
    return $fed && await $replica->drain({ whole => $fed }, %wait);
}

async sub _look ($replica) {
    my $row = await $replica->server->observe(quick => 1);
    my ($channel) = grep { $_->{name} eq $replica->saved->{name} } $row->{channels}->@*;
    return { %$row, id => $replica->id, channel => $channel // fail(refused => 'it is no longer a replica') };
}

sub points_at ($channel, $source) {
    return $channel->{port} == ($source->{repl_port} // $source->{port})
        && grep { $channel->{host} eq $_ } grep { defined } @$source{qw(repl_host hostname ip)};
}

sub _refuse_if_beyond ($position, $record) {
    fail(refused => 'its position in the old primary\'s binlog is not known') if !$position;
    return                                                                    if reaches($record->{end}, $position);
    return fail(diverged => 'it has reached '
            . position_text($position)
            . ', past '
            . position_text($record->{end})
            . ' where the new primary took over');
}

# What it has only received is discarded with the relay log, so only what it has applied counts. A feed, parking or
# a restart leaves the channel without its GTID mode or the identity of its source.
sub _refuse_if_ahead ($row, $saved, $record) {
    my $channel = {
        $row->{channel}->%*,
        $saved->%{ 'by_gtid', $row->{channel}{source_id} ? () : qw(source_id source_uuid) },
        gtid_received => '',
        received      => $row->{channel}{executed}
    };
    my $winner = { id => $record->{winner}, flavor => $record->{flavor}, gtids => $record->{gtids} };
    return if !holders_of_more([+{ %$row, channel => $channel }], $winner, $record->{end}, {});
    return fail(diverged => 'it has applied transactions of the old primary that the new one lacks');
}

1;
