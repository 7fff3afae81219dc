package Regent::Operation::Part::Replica;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# One replica in the course of an operation: freezing it, letting it apply what it has, feeding it what it
# lacks, attaching it, and putting it back. Every method can be repeated.

use Regent::Decide::Containment 'holding_of';
use Regent::Observe::Histories;
use List::Util 'max';
use Regent::Config;
use Regent::Observe::Snapshot 'FEED_USER';
use Regent::Operation::Part::Feed 'roll_back_fragment';
use Regent::Position 'gtids';
use Regent::Position::File qw(compare_positions position_text reaches);
use Regent::Util::Async    qw(background delay failure_of now poll value_within);
use Regent::Util::Error    qw(error_code fail);

# `saved` is the channel as it was before the operation; `row` is from a snapshot.
# `abandoned` ends its waits, when the operation is being undone. `place` is where a replica that is adrift stands.
use Class::Tiny qw(gate id saved row held abandoned place);

use constant { CONNECT_SECONDS => 10, PROGRESS_SECONDS => 2, EARLY_STOPS => 3, OBSTACLE_SECONDS => 0.1 };
use constant { ACCESS_DENIED => 1045, NEEDS_PUBLIC_KEY => 2061 };

my @OWN_OPTIONS = qw(BIND DELAY NETWORK_NAMESPACE);

# The options of a channel that say something about its server, and not about the cluster.
sub own_options ($channel) {
    my $options = $channel ? $channel->{options} : {};
    return { map { $_ => $options->{$_} } grep { exists $options->{$_} } @OWN_OPTIONS };
}

# The channel for a server that has none: like a replica's, with $own in place of that replica's own options.
sub modelled_on ($channel, $own = {}) {
    my %options = $channel->{options}->%*;
    delete @options{@OWN_OPTIONS};
    return { %$channel, options => { %options, %$own } };
}

sub is_stuck_on_fragments ($row) { return $row->{flavor} eq 'mysql' && $row->{release} < 80_000 && $row->{workers} }

sub cluster ($self) { return $self->gate->cluster }
sub server  ($self) { return $self->cluster->server($self->id) }
sub node    ($self) { return $self->cluster->node($self->id) }
sub channel ($self) { return $self->server->channel($self->saved->{name}) }

# The applier is started first: with both threads stopped, MariaDB would discard the relay log.
async sub freeze ($self, $channel, %options) {
    await $self->server->let_applier_write              if $options{sealed};
    await $self->server->set_semisync({ enabled => 0 }) if $options{waits_for_acks};
    return                                              if $channel->{receiver} eq 'stopped';
    await $self->server->start_applier($channel)
        if $channel->{applier} eq 'stopped' && !$channel->{applier_error};
    return await $self->server->stop_receiver($channel, %options);
}

# Notes where the frozen replica stands, and has its helper hold the relay logs open before they are purged.
sub hold ($self, $row) {
    my $channel = $self->{frozen} = $row->{channel};
    $self->{row} = $row;
    delete @$self{qw(goal was_pointed was_stopped_level)};
    $self->place($self->_shown_place($row));
    $self->{held} =
           $self->node->is_ready
        && $channel->{received}
        && $channel->{executed}
        && background($self->node->call(
        hold_relay_logs => directory => $row->{relay_dir},
        applier         => $channel->{relay},
        source_id       => $self->saved->{source_id},
        $channel->%{qw(executed received)}
        ));
    return;
}

# Its applier cannot be trusted with its relay log, which is read from the disk like any other's. That ends when it is
# pointed somewhere.
sub is_adrift ($self) {
    return $self->{frozen} && !$self->{was_pointed} && Regent::Observe::Histories::is_adrift($self->row);
}

# The place that it shows is never ahead of tables that are durable.
sub _shown_place ($self, $row) { return $row->{flush_at_commit} == 0 ? undef : $row->{channel}{executed} }

async sub _stop_in_place ($self) {
    await $self->server->stop_replication($self->saved);
    return { (await $self->channel)->%*, executed => $self->place };
}

# What it has, whole, of the primary's transactions; see Regent::Decide::Containment.
async sub holding ($self, $primary_id) {
    my $goal = !$self->is_adrift && await $self->goal;
    return holding_of($self->row, $primary_id, placed => 0, $goal ? (position => $goal->{whole}) : ());
}

# When its source began the binlog that its relay log comes from.
async sub birth ($self) {
    my $held  = $self->held && await value_within(1, $self->held->without_cancel);
    my $birth = $held       && $held->{birth};
    return $birth ? { %$birth, id => $self->id } : ();
}

# MySQL's workers would look for their gaps in a relay log that a power cut has torn. GTIDs close those anyway.
sub _may_be_torn ($self) {
    my $row = $self->row // return 0;
    return
          !$self->{was_pointed}
        && $row->{flavor} eq 'mysql'
        && $self->saved->{by_gtid}
        && $row->{channel}
        && !$row->{channel}{source_id} ? 1 : 0;
}

async sub point_at ($self, $grounds, %source) {
    await $self->gate->point_at($self->id, $self->saved, $grounds, %source, reset => $self->_may_be_torn);
    return $self->{was_pointed} = 1;
}

# For a replica that is known to have received whole transactions up to exactly this position.
sub expect ($self, $position) { return $self->{goal} = Future->done({ whole => $position }) }

sub has_goal ($self) { return $self->{goal} || $self->{frozen} }

# Resolves to { whole, fragment }: where its last whole transaction ends. Undef if only applying can tell.
sub goal ($self) {
    my $channel = $self->{frozen};
    return Future->done($self->place && { whole => $self->place }) if $self->is_adrift && !$self->{goal};
    $self->{goal} //= background(
        reaches($channel->{executed}, $channel->{received}) ? Future->done({ whole => $channel->{executed} })
        : $self->held
        ? Future->needs_all($self->node->call('relay_end'), $self->held->without_cancel->then_done)->else_done(undef)
        : Future->done(undef)
    );
    return $self->{goal}->without_cancel;
}

# Whether it seems to have applied all that it was frozen with.
async sub is_level ($self) {
    my $channel = $self->{frozen};
    return 0 if !$channel || $self->{was_pointed} || $self->is_adrift || !$self->_shows_truly($channel);
    return 1 if reaches($channel->{executed}, $channel->{received});
    return 0 if !$self->_shows_late;
    my ($goal, $is_idle) = await Future->needs_all($self->goal, $self->server->applier_is_idle($channel));
    return $goal && !$goal->{fragment} && $is_idle ? 1 : 0;
}

# For a switch, whose end is not known yet. Resolves to the place up to which it seems to have applied everything.
async sub glimpse ($self) {
    my $asking =
        $self->_shows_late ? $self->server->applier_is_idle({ $self->saved->%*, read_all => 1 }) : Future->done(0);
    my ($channel, $is_idle) = await Future->needs_all($self->channel, $asking);
    return if !$self->_shows_truly($channel);
    return $channel->{ $is_idle && $channel->{read_all} ? 'received' : 'executed' };
}

# One that seems level is stopped without a wait. Only what it shows afterwards is proof.
sub stop_level ($self) {
    return $self->server->stop_replication($self->saved)->on_done(sub (@) { $self->{was_stopped_level} = 1 });
}

sub _shows_truly ($self, $channel) {
    return $channel->{applier} eq 'running' && !$self->_may_overstate($channel) && !$self->_may_understate($channel);
}

sub _shows_late ($self) { return $self->row->{flavor} eq 'mysql' && $self->row->{workers} }

# Applies every whole transaction in the relay log, stops replication, and resolves to the channel.
# %limit: check (dies to give up), patience (seconds without progress), on_obstacle (told of a lock that is in the way).
async sub drain ($self, $goal, %limit) {
    my ($channel, $tries);
    return await $self->_stop_in_place if $self->is_adrift;
    until ($channel && (!$goal || reaches($channel->{executed}, $goal->{whole}))) {
        $channel = await $self->_await_applier($goal, ++$tries > EARLY_STOPS, %limit);
        last if $channel->{applier} eq 'stopped' && $channel->{receiver} eq 'stopped';
        await roll_back_fragment($self, $channel, $goal)
            if $goal && $goal->{format} && $goal->{fragment} && is_stuck_on_fragments($self->row);
        await $self->server->stop_replication($channel);
        $channel = await $self->channel;
    }

    # MariaDB can show a fragment as executed; see _may_overstate.
    return $goal && $goal->{fragment} && !$self->{was_pointed} ? { %$channel, executed => $goal->{whole} } : $channel;
}

async sub _await_applier ($self, $goal, $is_exact, %limit) {
    my ($started, $channel, $was_started, $must_see_idle) = (now);
    my ($moved, $told, $looked, $idle_since, $position) = ($started) x 3;
    while (1) {
        $channel = await $self->channel;
        $must_see_idle ||= $self->_may_overstate($channel) || $self->_may_understate($channel);
        last
            if reaches($channel->{executed}, $goal ? $goal->{whole} : $channel->{received})
            && (!$must_see_idle || $channel->{applier} eq 'running' && await $self->server->applier_is_idle($channel));
        if ($channel->{applier} eq 'stopped') {
            my $error = $channel->{applier_error};
            fail(applier => 'its applier stopped' . ($error ? " with error $error->{code}: $error->{text}" : ''))
                if $was_started++;
            await $self->server->start_applier($channel);
            next;
        }
        ($moved, $idle_since, $position) = (now, undef, $channel->{executed})
            if compare_positions($position, $channel->{executed});

        my $quiet = $self->_quiet_time_needed($goal, $is_exact);
        $idle_since = defined $quiet && (await $self->server->applier_is_idle($channel)) ? $idle_since // now : undef;
        last if defined $idle_since && (now - $idle_since >= $quiet || await $self->_has_applied_gtids($channel));

        $limit{check}->();
        if ($limit{on_obstacle} && now - max($moved, $looked) > OBSTACLE_SECONDS) {
            my $obstacle = (await $self->server->obstacle) || await $self->server->row_lock_obstacle;
            await $limit{on_obstacle}->($obstacle) if $obstacle;
            $looked = now;
        }
        fail(timeout => "its applier made no progress for $limit{patience} s") if now - $moved > $limit{patience};
        if (now - $told > PROGRESS_SECONDS) {
            $told = now;
            $self->cluster->log->info(sprintf '%s has applied up to %s of %s',
                $self->id, map { position_text($_) } $channel->@{qw(executed received)});
        }
        await delay((now - $started) / 20 < 0.1 ? 0.0005 + (now - $started) / 20 : 0.1);
    }
    return $channel;
}

# When MariaDB is told to keep its relay log, it shows all of it as executed until the applier next commits.
sub _may_overstate ($self, $channel) {
    return
           $self->row->{flavor} eq 'mariadb'
        && !$channel->{by_gtid}
        && $channel->{user} eq $self->saved->{user}
        && ($channel->{applier} eq 'stopped' && !$self->{was_stopped_level} || $self->saved->{by_gtid});
}

# After a restart, what it shows as received may be less than its relay log holds.
sub _may_understate ($self, $channel) { return !$channel->{source_id} && $channel->{user} eq $self->saved->{user} }

# With MySQL's workers the executed position is up to 300 ms late. If the goal is known and no fragment follows,
# an idle applier is stopped at once, which updates the position, and drain() checks it: it may only not have woken
# yet. If the goal is not known, only an applier that stays idle past that delay has nothing but a fragment left.
sub _quiet_time_needed ($self, $goal, $is_exact) {
    my $is_late = $self->_shows_late;
    return $is_late                                     ? 0.7 : 0.2 if !$goal;
    return $is_late && !$goal->{fragment} && !$is_exact ? 0   : undef;
}

async sub _has_applied_gtids ($self, $channel) {
    return 0 if !$channel->{by_gtid} || !$channel->{gtid_received};
    my $progress = await $self->server->progress;
    return gtids($self->row, $progress->{gtids})->contains(gtids($self->row, $channel->{gtid_received}));
}

# Makes a freeze outlast a restart: with the name of a feed's user, the replica cannot log in to its source. That
# discards the relay log, so it fails with `deferred` if applying the log takes more than $seconds.
async sub park ($self, $seconds) {
    my ($saved, $deadline) = ($self->saved, now + $seconds);
    my $channel = await $self->channel;
    fail(mismatch => 'its receiver has started again') if $channel->{receiver} ne 'stopped';
    return                                             if $channel->{user} ne $saved->{user};

    my $check = sub { fail(deferred => 'it is still applying its relay log') if $saved->{delay} || now > $deadline };
    $channel = await $self->drain(await($self->goal), check => $check, patience => 60);
    fail(deferred => 'its position is not known') if !$channel->{executed};
    await $self->lock_out($channel->{executed});
    $self->expect($channel->{executed});
    return;
}

# For a replica that is drained and stopped.
sub lock_out ($self, $position, $grounds = { drained => 1 }) {
    my %source = ($self->saved->%{qw(host port options)}, user => FEED_USER . 'parked');
    return $self->point_at($grounds, %source, position => $position);
}

# Points the stopped replica at the server $source_id, and waits until its receiver is connected. $grounds are the gate's,
# for discarding its relay log. %place: position, by_gtid; for a server that has no password stored, password, and
# other_password, a sub that resolves to one more to try.
async sub attach ($self, $source_id, $grounds, %place) {
    my ($saved,   $config)        = ($self->saved, $self->cluster->server($source_id)->config);
    my ($account, $other_account) = await $self->_accounts($config, %place);
    my %source = (
        Regent::Config::replication_address($config, $saved->{host}),
        options => $saved->{options},
        %place{qw(position by_gtid)}, %$account
    );
    await $self->gate->clear_to_receive($self->id, $source_id);
    while (1) {
        await $self->point_at($grounds, %source);
        my $error = (await failure_of($self->start($source_id))) // return;
        if (error_code($error) == NEEDS_PUBLIC_KEY && !$source{options}{GET_PUBLIC_KEY}) {
            $self->cluster->log->warning(
                $self->id . " has to ask $source_id for its public key, since it does not use TLS");
            $source{options} = { $source{options}->%*, GET_PUBLIC_KEY => 1 };
        }
        else {
            my $other = error_code($error) == ACCESS_DENIED && $other_account && await $other_account->();
            die $error if !$other || !defined $other->{password};
            %source = (%source, %$other);
            undef $other_account;
        }
        await $self->server->stop_replication($saved);
    }
}

# The account to try first, and a sub that resolves to another. A stored password is replaced only if it has been
# refused, or can be put back.
async sub _accounts ($self, $config, %place) {
    my $own        = $self->saved->{user};
    my $configured = { user => $config->{repl_user} // $own, password => $config->{repl_password} };
    if (defined $place{password}) {
        my $other =
            async sub () { +{ user => $own, password => $place{other_password} && await $place{other_password}->() } };
        return ({ %$configured, password => $place{password} }, $other);
    }
    my $is_another = $configured->{user} ne $own;
    my $stored = $is_another ? await value_within(1, $self->server->stored_password($self->saved, $self->node)) : undef;
    return ($configured,      sub () { Future->done({ user => $own, password => $stored }) }) if defined $stored;
    return ({ user => $own }, sub () { Future->done($configured) });
}

async sub start ($self, $source_id) {
    await $self->gate->start_replication($self->id, $self->saved, $source_id);
    my $connected = async sub {
        fail(cancelled => 'the operation is being undone') if $self->abandoned;
        my $channel = await $self->channel;
        my $error   = $channel->{receiver_error} // $channel->{applier_error};
        my $kind =
            $error && $channel->{receiver} eq 'connecting' && !$channel->{applier_error} ? 'connection' : 'replication';
        fail($kind => "its replication failed with error $error->{code}: $error->{text}", code => $error->{code})
            if $error;
        return $channel->{receiver} eq 'running' && $channel->{received} && $channel->{source_id};
    };
    await poll(CONNECT_SECONDS, $connected) or fail(connection => 'its receiver did not connect');
    return;
}

# Makes the stopped replica follow its former source again, from $position in that source's binlog.
sub point_back ($self, $position, $grounds) {
    my $saved = $self->saved;
    return $self->point_at($grounds, $saved->%{qw(host port user options by_gtid)}, position => $position);
}

# Gives it its own source and options again, and leaves it stopped at what it has applied. What it has only received
# came out of logs that are still there.
async sub restore_channel ($self, %how) {
    my $channel = await $self->channel;
    return if "@$channel{qw(host port user)}" eq join ' ', $self->saved->@{qw(host port user)};
    await $self->server->stop_replication($channel);
    my $place = (await $self->channel)->{executed};
    return await $self->lock_out($place, { source_has_all => 1 }) if $how{parked};
    return await $self->point_back($place, { source_has_all => 1 });
}

# Undoes whatever the operation did to this replica. %undo: source_alive; and, if it may have been attached to the
# winner, `attached_at`, the place in that one's binlog which is the same as `position` in its source's.
async sub put_back ($self, %undo) {
    my ($saved, $server, $gate) = ($self->saved, $self->server, $self->gate);
    my $channel         = await $self->channel;
    my $is_moved        = "@$channel{qw(host port user)}" ne "@$saved{qw(host port user)}";
    my $followed_winner = $is_moved && index($channel->{user}, FEED_USER) != 0;
    await $gate->clear_to_receive($self->id, $saved->{source}) if $saved->{receiver} ne 'stopped';
    fail(diverged => 'it has gone on replicating through another server')
        if $followed_winner
        && !$saved->{by_gtid}
        && $undo{attached_at}
        && !reaches($undo{attached_at}, $channel->{executed});
    my $is_idle    = $channel->{read_all} || $channel->{applier} eq 'stopped';
    my $is_drained = $is_idle && reaches($channel->{executed}, $channel->{received});

    # What it has from a feed or from the winner came out of logs that are still there.
    my $grounds     = { drained => $is_drained, source_has_all => $undo{source_alive} || $is_moved };
    my $may_discard = $is_drained || $undo{source_alive};
    if ($is_moved || $may_discard && $channel->{by_gtid} ne $saved->{by_gtid}) {
        await $server->stop_replication($channel);
        $channel = await $self->channel;
        await $self->point_back($followed_winner && $undo{position} || $channel->{executed}, $grounds);
        $channel = await $self->channel;
    }
    if ($saved->{applier} ne 'stopped' && $channel->{applier} eq 'stopped') {
        await(
              $may_discard
            ? $gate->start_applier_afresh($self->id, $channel, $grounds)
            : $server->start_applier($channel)
        );
    }
    return if $saved->{receiver} eq 'stopped' || $channel->{receiver} ne 'stopped';
    return await $gate->start_receiver($self->id, await($self->channel), $saved->{source},
        afresh => $may_discard && $grounds);
}

1;
