package Regent::Observe::Examination;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Gathers the evidence about a primary that is in doubt: from the manager, from the helper on its host, and
# from the replicas and their hosts.

use List::Util qw(first max min uniq);
use Regent::Config;
use Regent::Decide::Containment 'progress_of';
use Regent::Decide::Diagnosis qw(diagnose diagnose_restart);
use Regent::Decide::Topology  qw(followers is_up row_of);
use Regent::Observe::Restart 'examine_primary';
use Regent::Position::File qw(furthest position_text);
use Regent::Util::Async    qw(background delay now value_within);
use Regent::Util::Error 'fail';

# `witness` tests the primary from a replica that has no helper. `was_cut`: it has ended a connection, as in a crash.
use Class::Tiny qw(cluster id quiet_since witness was_cut),
    { silence => sub ($self) { Regent::Observe::Silence->new(node => $self->node, began => $self->quiet_since) } };
use Regent::Observe::Silence;

use constant { LAST_LOOK_SECONDS => 0.1, EXIT_SECONDS => 0.25, GLANCE_SECONDS => 0.02 };

sub BUILD ($self, $) { return $self->{quiet_since} //= now }

sub server ($self) { return $self->cluster->server($self->id) }
sub node   ($self) { return $self->cluster->node($self->id) }

async sub answers ($self, $seconds = LAST_LOOK_SECONDS) {
    return (await $self->server->probe($seconds))->{answer} eq 'alive';
}

# One look, of at most $seconds. Resolves to the diagnosis, with the snapshot that it rests on.
async sub look ($self, $seconds) {
    my $cluster  = $self->cluster;
    my $deadline = now + $seconds;
    $cluster->watch->missed($self->id);
    my $probe      = background($self->server->probe($seconds));
    my $process    = background($self->_process($probe, $seconds));
    my $is_hanging = !$probe->is_ready && !$self->was_cut;
    my $snapshot   = await $cluster->snapshot(quick => 1, heartbeats => $is_hanging, skip => $self->id, patience => 1);

    my %evidence = (witnesses => [], receiving => [$self->_receiving($snapshot)], local => $self->server->is_local);
    await value_within(GLANCE_SECONDS, $probe) if $self->was_cut;
    my $is_clear = $probe->is_ready
        && ($probe->result->{answer} eq 'alive'
        || $probe->result->{answer} eq 'refused' && (await $process) ne 'unknown');
    if (!$is_clear) {
        my $left = max $deadline - now, min $seconds, LAST_LOOK_SECONDS;
        $evidence{witnesses} = [
            await Future->needs_all(
                map { $self->_witness($_, $left) } grep { $_->{locked} } followers($snapshot, $self->id)
            )
        ];
    }
    $evidence{probe}     = await $probe;
    $evidence{process}   = $evidence{probe}{answer} eq 'refused' ? await $process : 'unknown';
    $evidence{quiet_for} = now - $self->quiet_since;
    $self->silence->note_look($evidence{probe}, $evidence{witnesses}->@*);
    $evidence{host_quiet_for} = min $evidence{quiet_for}, $self->silence->host_quiet_for;
    $self->{refused}          = $evidence{probe}{answer} eq 'refused';
    $self->was_cut($self->{refused});

    my $diagnosis = diagnose($snapshot, row_of($snapshot, $self->id), \%evidence);
    $self->quiet_since(now) if $diagnosis->{name} eq 'alive';
    $self->_tell_watch($diagnosis);
    return { %$diagnosis, snapshot => $snapshot, answers => $evidence{probe}{answer} eq 'alive' };
}

# The operator's word stands in for a second observer, and for failover_grace, but not against a primary that answers.
async sub confirm_death ($self, $primary) {
    my $timeout = $self->cluster->config->get('failure_timeout');
    my $started = now;
    while (1) {
        my $diagnosis = await $self->look(max 0.2, min 1, $started + $timeout - now);
        if ($diagnosis->{answers} && is_up($primary)) {
            my $restart = diagnose_restart($diagnosis->{snapshot},
                $primary, await examine_primary($self->cluster, $diagnosis->{snapshot}, $primary));
            return { %$diagnosis, %$restart } if $restart->{fail_over};
        }
        my ($name, $is_late) = ($diagnosis->{name}, now - $started >= $timeout);
        return $diagnosis if $name eq 'crashed' || $name eq 'silent' || $name eq 'unknown' && $is_late;
        fail(refused => "$primary->{id} is not dead: $diagnosis->{reason}. To move a live primary, use 'regent switch'")
            if $name eq 'alive' || $name eq 'stopping' && $is_late;
        await delay(0.05);
    }
}

# What can be done on the primary's host; see Regent::Decide::Failover. A host that has been silent is not waited for.
async sub host_facts ($self, $snapshot, %known) {
    my $node = $self->node;
    my %host = (process => 'unknown', answers => 0, directories => [$self->_directories($snapshot)], %known);
    my $wait = $self->{refused} || $host{answers} || !$self->{asked} ? $node->config->{ssh_connection_timeout} : 0;
    return \%host if !$wait && $node->answered_at < $self->{asked};

    return \%host if !await value_within($wait || 1, $node->start->then_done(1));

    my $remembered = $self->cluster->memory->server($self->id) // {};
    my $process    = $self->cluster->memory->data->{processes}{ $self->id };
    my @replicas   = followers($snapshot, $self->id);
    my $newest     = furthest(map { progress_of($_) } @replicas) // $remembered->{binlog};
    my $server_id  = $remembered->{server_id} // first { $_ } map { $_->{channel}{source_id} } @replicas;
    my @where = (directories => $host{directories}, from => { ($newest // {})->%*, pos => 4 }, server_id => $server_id);
    my $finding = $newest ? value_within(2, $node->call(try_binlog => @where)) : Future->done(undef);

    # Only a server that was never seen alive is looked for by its binlog.
    my $directory    = $process ? undef : ((await $finding) // {})->{directory};
    my $inspection   = (await value_within(2, $self->_inspect(0, $self->{refused}, $directory))) // return \%host;
    my $binlog       = await $finding;
    my $is_same_boot = $process && $process->{boot_id} eq $inspection->{boot_id};
    my $can_kill     = $is_same_boot && $process->{can_kill} && $process->{proved};
    return {
        %host,
        reachable    => 1,
        newest       => $newest,
        ran_again    => _has_run_again($remembered, $process, $inspection),
        process      => $inspection->{state},
        can_kill     => $can_kill && $inspection->{state} ne 'unknown'    ? 1 : 0,
        binlog       => $binlog   && $self->cluster->policy->{reads_tail} ? 1 : 0,
        binlog_whole => $is_same_boot || ($remembered->{sync_binlog} // 0) == 1 ? 1 : 0,
        rebooted     => $is_same_boot || $host{answers} && !$process            ? 0 : 1,
    };
}

sub _has_run_again ($remembered, $process, $inspection) {
    return 0 if !$process || !$inspection->{last_pid} || $inspection->{last_pid} == $process->{pid};
    return ($process->{server_started_at} // -1) == ($remembered->{started_at} // 0) ? 1 : 0;
}

sub _tell_watch ($self, $diagnosis) {
    my $watch = $self->cluster->watch;
    return $watch->heard_of($self->id)  if $diagnosis->{name} eq 'alive';
    return $watch->seen_dead($self->id) if $self->{refused};
    return $watch->seen_silent;
}

# The helper is asked in every look, so that its silence is known by the time that it matters.
async sub _process ($self, $probe, $seconds) {
    my $node = $self->node;
    $self->{asked} //= now;
    background($node->start->else_done);
    return 'unknown' if !$node->is_ready || $node->is_working && $self->{inspecting};

    # After a crash, a distant manager does not wait for its own probe before it asks.
    await value_within(GLANCE_SECONDS, $probe) if !$self->was_cut;
    my $is_refused    = $probe->is_ready && $probe->result->{answer} eq 'refused';
    my $may_be_ending = $probe->is_ready ? $is_refused : $self->was_cut;
    $self->{inspecting} = 1;
    my $inspection = background($self->_inspect($may_be_ending ? EXIT_SECONDS : 0, $is_refused));
    $inspection->on_ready(sub (@) { $self->{inspecting} = 0 });
    $self->silence->note_question($inspection);
    my $result = await value_within(max(1, $seconds) + EXIT_SECONDS, $inspection->without_cancel);
    return $result ? $result->{state} : 'unknown';
}

sub _inspect ($self, $seconds, $is_refused, $binlog_directory = undef) {
    return $self->node->call(
        inspect          => $self->cluster->memory->process_of($self->id),
        seconds          => $seconds,
        address          => $self->server->address,
        is_refused       => $is_refused ? 1 : 0,
        binlog_directory => $binlog_directory
    );
}

# For a primary that was never seen alive, the replicas' own layout is the best guess. The helper checks the server id.
sub _directories ($self, $snapshot) {
    my $config     = $self->server->config;
    my $remembered = $self->cluster->memory->server($self->id);
    my @configured = Regent::Config::binlog_directories($config);
    return uniq $config->{master_binlog_dir} ? @configured : (), $remembered->{binlog_dir} if $remembered;
    return uniq @configured, map { $_->{binlog_dir} // () } $snapshot->{servers}->@*;
}

sub _receiving ($self, $snapshot) {
    my @receiving;
    for my $row (followers($snapshot, $self->id)) {
        my $channel = $row->{channel};
        my $mark    = $channel->{receiver} eq 'running' && join ' ', position_text($channel->{received}),
            $channel->{heartbeats} // 0;
        my $before = $self->{marks}{ $row->{id} };
        $self->{marks}{ $row->{id} } = $mark;
        push @receiving, $row->{id} if $mark && $before && $mark ne $before;
    }
    return @receiving;
}

# A witness tries the address that its replica uses.
async sub _witness ($self, $row, $seconds) {
    my ($node, $channel) = ($self->cluster->node($row->{id}), $row->{channel});
    my %address =
        $channel->{on_feed}
        ? (host => $self->server->config->{ip}, port => $self->server->config->{port})
        : $channel->%{qw(host port)};
    my $has_helper = $node->is_ready;
    my $result =
        $has_helper
        ? await value_within($seconds + 1, $node->call(probe => %address, seconds => $seconds))
        : await value_within($seconds + 3, $self->witness->test($row, $seconds));
    return {
        id             => $row->{id},
        answer         => $result ? $result->{answer} : 'untested',
        host_is_silent => $result && $result->{host_is_silent},
        is_by_replica  => !$has_helper,
        beside_manager => $self->cluster->server($row->{id})->is_local
    };
}

1;
