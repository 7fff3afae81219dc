package Regent::Service::Charge;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Whether this manager is the one in charge of the cluster: taking charge, standing by, and giving way.

use List::Util qw(all any);
use Regent::Act::Gate;
use Regent::Decide::Topology qw(find_primary has_restarted is_deposed is_receiving is_up row_of);
use Regent::Util::Async      qw(delay failure_of now settle_all value_within);
use Regent::Util::Error 'error_text';
use Regent::Util::Json 'to_json';

use Class::Tiny qw(watcher upkeep);

sub cluster ($self) { return $self->watcher->cluster }

# Resolves to true once this manager holds the locks, and has no unfinished operation.
async sub take ($self) {
    my ($watcher, $cluster) = ($self->watcher, $self->cluster);
    return 1 if $cluster->policy->{observe};
    return 0 if !await $self->_is_elected;
    return 0 if !$cluster->lock->is_wanted && !await $self->_acquire;

    my $record = await $watcher->manager->finish_journal;
    $self->upkeep->proxies->lift_holds if delete $self->{is_new} && !$watcher->manager->is_moving_primary;
    return 1                           if !$record;
    $cluster->memory->set(took_over => undef);
    $watcher->note_outcome($record)        if $record->{outcome} ne 'interrupted';
    $watcher->stop(20)                     if $record->{mismatch};
    $self->stand_by($cluster->lock->rival) if $cluster->lock->rival;
    return !$watcher->manager->has_journal && !$watcher->stopping;
}

sub stand_by ($self, $why) {
    my ($watcher, $cluster) = ($self->watcher, $self->cluster);
    $self->upkeep->sentinel->stop;
    $cluster->lock->release(keep_reading => 1);
    $watcher->state('standby');
    $cluster->alert(standby => $why =~ s/ on .*//r . '; standing by');
    $watcher->stop(1) if !$cluster->policy->{stands_by};
    return 0;
}

# A manager that was suspended in mid-operation may be all that knows how to put the cluster in order again.
async sub has_given_way ($self, $snapshot, $primary) {
    my $watcher = $self->watcher;
    if (_is_in_order($snapshot, $primary) || $self->cluster->memory->is_paused) {
        delete @$self{qw(stuck_since was_lost)};
        return 0;
    }

    # A primary that has just failed is this manager's to replace first.
    my $is_lost = $primary && !is_up($primary) ? 1 : 0;
    delete $self->{stuck_since} if $is_lost && !$self->{was_lost};
    $self->{was_lost} = $is_lost;
    return 0 if now < ($self->{stuck_since} //= now) + $watcher->setting('failure_timeout') + 1;
    return 0
        if !$self->cluster->lock->is_wanted
        || !(await $self->_rivals($snapshot))->{waits}
        || $watcher->manager->operation;
    delete $self->{stuck_since};
    $self->{absent_until} = now + 3 * $watcher->setting('ping_interval') + 2;
    return !$self->stand_by('another manager has an unfinished operation');
}

sub _is_in_order ($snapshot, $primary) {
    return 0 if !$primary || !is_up($primary) || $primary->{read_only};
    my @others = grep { $_ != $primary && is_up($_) && !is_deposed($snapshot, $_->{id}) } $snapshot->{servers}->@*;
    return all { is_receiving($_) && $_->{channel}{applier} eq 'running' } @others;
}

# A primary that this manager was about to reopen, one that it has deposed and not yet attached, or a receiver that
# it has stopped for a moment.
sub _has_work_left ($snapshot, $primary) {
    return 1 if $snapshot->{memory}{closed} && $primary && $primary->{read_only};
    my @idle = grep { is_up($_) && !is_receiving($_) } $snapshot->{servers}->@*;
    return any { is_deposed($snapshot, $_->{id}) || $snapshot->{memory}{witnessing}{ $_->{id} } } @idle;
}

async sub _acquire ($self) {
    my ($watcher, $cluster) = ($self->watcher, $self->cluster);
    my $was_standby = $watcher->state eq 'standby' && !$watcher->election;
    return 0                                             if now < ($self->{absent_until} // 0);
    await delay(rand $watcher->setting('ping_interval')) if $was_standby;    # two rivals must not keep colliding
    if (my $error = await failure_of($cluster->lock->acquire)) {
        $self->stand_by(error_text($error));
        await $self->_look_on if !$watcher->election && !$watcher->stopping;
        return 0;
    }
    $cluster->log->is_news(watching => undef);
    $watcher->state('starting');
    await Regent::Act::Gate->new(cluster => $cluster)->claim(0);
    await $self->_note_takeover     if $was_standby;
    await $self->_read_shared_store if $watcher->election;
    $cluster->alerts->adopt;
    $self->upkeep->announcer->start_afresh;
    $self->{is_new} = 1;
    $cluster->alert(standby => undef);
    $cluster->alert(reload  => undef) if !$self->{was_in_charge}++;
    return 1;
}

# Whoever held the locks until now may have written since the election.
async sub _read_shared_store ($self) {
    await value_within(3, $self->watcher->election->store->reconcile);
    await $self->cluster->memory->load;
    return $self->watcher->manager->has_journal(1);
}

# Without a shared store, a standby knows only what it has seen. It learns the cluster while the other manager is
# idle, so that it can tell what that one has left half done.
async sub _look_on ($self) {
    my $cluster  = $self->cluster;
    my $snapshot = await $cluster->snapshot;
    $self->upkeep->start_helpers($snapshot);
    my ($primary) = find_primary($snapshot);
    return await settle_all(map { $_->show_unfinished } grep { $_->is_connected } $cluster->servers)
        if _has_work_left($snapshot, $primary) || await $cluster->store->get('journal')->else_done(undef);
    return                                         if !$primary;
    return $cluster->watch->missed($primary->{id}) if !is_up($primary);
    my $rivals = await $self->_rivals($snapshot);
    return if !$rivals->{holds} || $rivals->{acts} || $primary->{read_only} && has_restarted($primary);
    $cluster->memory->set(took_over => undef, closed => undef, unpublished => undef);
    $cluster->learning->learn($snapshot, $primary);
    $self->_doubt_what_the_other_may_change;
    return await $cluster->memory->save_if_due;
}

# It may drain another server than this manager once did; and beside a primary that is cut off, lower the count of ackers.
sub _doubt_what_the_other_may_change ($self) {
    my $memory  = $self->cluster->memory;
    my $drained = $memory->data->{drained};
    $memory->mark(drained => $_, { $drained->{$_}->%*, keeps_vote => 1 }) for keys %$drained;
    return $self->_may_degrade && $self->cluster->watch->lapse;
}

sub _may_degrade ($self) { return $self->watcher->setting('semisync_degrade') ne 'off' }

async sub _rivals ($self, $snapshot) {
    my @servers = map  { $self->cluster->server($_->{id}) } grep { is_up($_) } $snapshot->{servers}->@*;
    my @answers = grep { defined } await Future->needs_all(map { value_within(1, $_->rivals) } @servers);
    my %rivals;
    for my $answer (@answers) { $rivals{$_} ||= $answer->{$_} for keys %$answer }
    return \%rivals;
}

# Replicas that have stopped or moved since the other manager was last idle are its work.
async sub _note_takeover ($self) {
    my $memory   = $self->cluster->memory;
    my $snapshot = await $self->cluster->snapshot;
    $memory->set(took_over => 1);
    for my $row (grep { $_->{channel} && $_->{remembered} && $_->{remembered}{channel} } $snapshot->{servers}->@*) {
        my ($now, $before) = ($row->{channel}, $row->{remembered}{channel});
        my $is_halted = any { $now->{$_} eq 'stopped' && $before->{$_} ne 'stopped' } qw(receiver applier);
        $memory->mark(unsettled => $row->{id}, $before) if $is_halted || $now->{source} ne $before->{source};
    }
    return if !$memory->data->{unsettled}->%*;

    # It may only be suspended, with an order to kill on its way.
    $memory->set(number => $self->cluster->number + 1);
    return await Regent::Act::Gate->new(cluster => $self->cluster)->claim($memory->data->{number});
}

# With etcd, a manager tries for the servers' locks only while it is elected.
async sub _is_elected ($self) {
    my ($watcher, $cluster) = ($self->watcher, $self->cluster);
    my $election = $watcher->election // return 1;
    return 1 if $election->is_leader;
    if ($cluster->lock->is_wanted) {
        $watcher->manager->cancel('another manager takes over') if $watcher->manager->operation;
        await $watcher->manager->when_idle;
        $cluster->lock->release;
    }
    $self->upkeep->sentinel->stop;
    $watcher->state('standby');
    await $cluster->memory->load;
    my $snapshot = await $cluster->snapshot;
    $self->upkeep->keep($snapshot);
    $self->_check_shared_memory($snapshot);
    $election->tell_fitness($snapshot);
    $election->on_change(sub { $watcher->wake });
    $self->upkeep->start_helpers({ servers => [] });
    return 0;
}

# What the elected manager remembers of the primary is as good as this one's own reading, while the two agree.
sub _check_shared_memory ($self, $snapshot) {
    my $watch   = $self->cluster->watch;
    my $primary = row_of($snapshot, $snapshot->{memory}{primary} // '') // return;
    return $watch->missed($primary->{id}) if !is_up($primary);
    my ($now, $shared) =
        map { to_json([($_->{semisync} // {})->@{qw(active timeout waits_alone wait_point acks)}]) } $primary,
        $primary->{remembered} // {};
    return $now eq $shared
        && !$self->_may_degrade ? $watch->read_at($primary->{id}, $snapshot->@{qw(taken_at slowed_by)}) : $watch->lapse;
}

1;
