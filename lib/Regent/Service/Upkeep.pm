package Regent::Service::Upkeep;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A watcher's round, every ping_interval: read all servers, remember them, and start whatever repair is due.

use List::Util 'first';
use Regent::Act::Gate;
use Regent::Decide::Diagnosis 'diagnose_restart';
use Regent::Decide::Status 'rehearse';
use Regent::Decide::Topology qw(find_primary has_restarted is_up);
use Regent::Observe::Examination;
use Regent::Observe::Survey 'identify_process';
use Regent::Service::Guard;
use Regent::Service::Repairs;
use Regent::Service::Sentinel;
use Regent::Service::Stall;
use Regent::Util::Async qw(background delay failure_of now value_within);
use Regent::Util::Error 'error_text';

use Class::Tiny qw(watcher), {
    guard    => sub ($self) { Regent::Service::Guard->new(cluster => $self->cluster) },
    sentinel => sub ($self) { Regent::Service::Sentinel->new(cluster => $self->cluster) },
    stall    => sub ($self) { Regent::Service::Stall->new(cluster => $self->cluster) },
    repairs  => sub ($self) {
        Regent::Service::Repairs->new(
            cluster  => $self->cluster,
            manager  => $self->watcher->manager,
            sentinel => $self->sentinel
        );
    },
};

use constant { SSH_RETRY_SECONDS => 5, EVENT_SECONDS => 5 };

sub cluster ($self) { return $self->watcher->cluster }

async sub round ($self) {
    my ($watcher, $cluster) = ($self->watcher, $self->cluster);
    my $manager = $watcher->manager;
    return if $manager->is_moving_primary || !await $self->_take_charge;

    my $generation = $manager->generation;
    my $snapshot   = await $cluster->snapshot;
    return                                         if $generation != $manager->generation || $watcher->stopping;
    return $self->_stand_by($cluster->lock->rival) if $cluster->lock->rival;
    $self->_keep($snapshot);
    $watcher->election->tell_fitness($snapshot, idle => !$manager->operation && !$watcher->doubt) if $watcher->election;
    $self->_start_helpers($snapshot);

    my ($primary, $why) = find_primary($snapshot);
    $cluster->alert(topology => $why && "cannot tell which server is the primary: $why");
    $self->_watch($primary && $primary->{id});
    return if !$primary;

    $self->sentinel->review($snapshot, $primary, $manager->operation && $manager->operation->record->{server})
        if $self->_may_act;
    await $self->_check_for_stall($snapshot, $primary);
    return if !is_up($primary) || $generation != $manager->generation || await $self->_is_closed($snapshot, $primary);

    await $self->_list_events($primary);
    return if $generation != $manager->generation;
    $cluster->memory->remember($snapshot, $primary);
    $self->_tell_troubles($snapshot, $primary);

    return if $cluster->policy->{observe};
    if    (!$self->_may_act) { await $self->guard->disarm }
    elsif (!$watcher->doubt) { await $self->_mend($snapshot, $primary) }
    return await $cluster->memory->save_if_due;
}

sub recent_snapshot ($self) {
    my $kept = $self->{kept} // return;
    return
        if $kept->{generation} != $self->watcher->manager->generation
        || now > $kept->{at} + 2 * $self->watcher->setting('ping_interval');
    return $kept->{snapshot};
}

# Requests that come together share one reading. It takes no lock and changes nothing, even in mid-operation.
sub fresh_snapshot ($self) {
    $self->{reading} = background($self->cluster->snapshot) if !$self->{reading} || $self->{reading}->is_ready;
    return $self->{reading}->without_cancel;
}

sub _keep ($self, $snapshot) {
    return $self->{kept} = { snapshot => $snapshot, at => now, generation => $self->watcher->manager->generation };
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
    $self->sentinel->stop;
    $watcher->state('standby');
    await $cluster->memory->load;
    $election->tell_fitness($self->_keep(await $cluster->snapshot)->{snapshot});
    $election->on_change(sub { $watcher->wake });
    $self->_start_helpers({ servers => [] });
    return 0;
}

async sub finish ($self) {
    $self->sentinel->stop;
    return if $self->watcher->state ne 'watching' || $self->cluster->policy->{observe};
    await $self->guard->disarm;
    return await $self->cluster->memory->save;
}

sub _may_act ($self) { return !$self->cluster->policy->{observe} && !$self->cluster->memory->is_paused }

async sub _take_charge ($self) {
    my ($watcher, $cluster) = ($self->watcher, $self->cluster);
    return 1 if $cluster->policy->{observe};
    return 0 if !await $self->_is_elected;
    if (!$cluster->lock->is_wanted) {
        await delay(rand $watcher->setting('ping_interval'))
            if $watcher->state eq 'standby' && !$watcher->election;    # two rivals must not keep colliding
        my $error = await failure_of($cluster->lock->acquire);
        return $self->_stand_by(error_text($error)) if $error;
        $cluster->alert(standby => undef);
        $cluster->log->is_news(watching => undef);
        $watcher->state('starting');

        # Whoever held the locks until now may have written since the election.
        if ($watcher->election) {
            await value_within(3, $watcher->election->store->reconcile);
            await $cluster->memory->load;
            $watcher->manager->has_journal(1);
        }
    }
    my $record = (await $watcher->manager->finish_journal) // return 1;
    $watcher->note_outcome($record)         if $record->{outcome} ne 'interrupted';
    $watcher->stop(20)                      if $record->{mismatch};
    $self->_stand_by($cluster->lock->rival) if $cluster->lock->rival;
    return !$watcher->manager->has_journal && !$watcher->stopping;
}

sub _stand_by ($self, $why) {
    my ($watcher, $cluster) = ($self->watcher, $self->cluster);
    $self->sentinel->stop;
    $cluster->lock->release;
    $watcher->state('standby');
    $cluster->alert(standby => $why =~ s/ on .*//r . '; standing by');
    $watcher->stop(1) if !$cluster->policy->{stands_by};
    return 0;
}

sub _watch ($self, $id) {
    my $watcher = $self->watcher;
    $self->cluster->log->info(($self->cluster->policy->{observe} ? 'observing ' : 'watching ') . $id)
        if $self->cluster->log->is_news(watching => $id) && $id;
    return if $watcher->state eq 'watching' && ($watcher->primary // '') eq ($id // '');
    $watcher->primary($id);
    $watcher->doubt(undef);
    $watcher->state('watching');
    return $watcher->wake;
}

sub _start_helpers ($self, $snapshot) {
    my $cluster = $self->cluster;
    if (now > ($self->{ssh_tried_at} // -SSH_RETRY_SECONDS) + SSH_RETRY_SECONDS) {
        $self->{ssh_tried_at} = now;
        background($_->start->else_done) for grep { !$_->is_ready } $cluster->all_nodes;
    }
    for my $row (grep { is_up($_) && $_->{helper} } $snapshot->{servers}->@*) {
        next if ($self->{identified}{ $row->{id} } // 0) == $row->{started_at};
        $self->{identified}{ $row->{id} } = $row->{started_at};

        # The former process tells whether the host has rebooted, until the restart has been judged.
        background(identify_process($cluster, $row)->else_done)
            if !has_restarted($row) || !delete $self->{identified}{ $row->{id} };
    }
    return;
}

async sub _check_for_stall ($self, $snapshot, $primary) {
    my $watcher = $self->watcher;
    return if $watcher->doubt && $watcher->doubt->{name} ne 'stalled';
    my $stall = await $self->stall->look($snapshot, $primary, may_write => $self->_may_act);
    return if $watcher->doubt && $watcher->doubt->{name} ne 'stalled';
    $watcher->doubt($stall && { $stall->%{qw(name reason)} });
    $self->cluster->alert(stall => $stall && "$primary->{id}: stalled: $stall->{reason}", 'error');
    return $stall && $stall->{fail_over} && await $self->_replace_live_primary($snapshot, $primary, $stall);
}

# True while a primary that restarted, or that an operation left closed, is not yet back in service. Until then,
# what was remembered of it is kept.
async sub _is_closed ($self, $snapshot, $primary) {
    my ($watcher, $cluster) = ($self->watcher, $self->cluster);
    my $memory = $cluster->memory->data;
    return 0 if ($memory->{primary} // '') ne $primary->{id} || !$memory->{closed} && !has_restarted($primary);

    $cluster->memory->set(guard => undef) if has_restarted($primary);
    my $restart = diagnose_restart($snapshot, $primary, await $cluster->server($primary->{id})->binlog_sizes);
    if ($restart->{fail_over}) {
        $cluster->alert(restart => "$primary->{id}: rewound: $restart->{reason}", 'error');
        await $self->_replace_live_primary($snapshot, $primary, $restart);
        return 1;
    }
    my $lost_semisync = $primary->{remembered}{semisync}{enabled} && !$primary->{semisync}{enabled};
    if (  !$cluster->policy->{reopens}
        || $cluster->policy->{observe}
        || !$memory->{closed} && !($memory->{was_open} && ($primary->{read_only} || $lost_semisync)))
    {
        $cluster->log->warning("$primary->{id} restarted in place") if has_restarted($primary);
        return 0;
    }
    return 1 if !$self->_may_act;

    my $record = await $watcher->manager->perform($watcher->manager->create(reopen => primary => $primary->{id}));
    $cluster->alert(restart => $record->{error} // "$primary->{id} was reopened at $record->{id}");
    $cluster->memory->remember_restart($primary) if !$record->{error};
    $watcher->wake;
    return 1;
}

async sub _list_events ($self, $primary) {
    return if now < ($self->{events_listed_at}{ $primary->{id} } // -EVENT_SECONDS) + EVENT_SECONDS;
    $self->{events_listed_at} = { $primary->{id} => now };
    return $primary->{events} = await value_within(1, $self->cluster->server($primary->{id})->enabled_events);
}

sub _replace_live_primary ($self, $snapshot, $primary, $diagnosis) {
    my $examination = Regent::Observe::Examination->new(cluster => $self->cluster, id => $primary->{id});
    return $self->watcher->fail_over($examination, { %$diagnosis, snapshot => $snapshot, answers => 1 });
}

async sub _mend ($self, $snapshot, $primary) {
    my $cluster = $self->cluster;
    if (!$self->{announced}++ && !$primary->{read_only} && $cluster->policy->{announces}) {
        my $is_certain = !grep { !is_up($_) || $_ != $primary && !$_->{channel} } $snapshot->{servers}->@*;
        my $change =
            { to => $cluster->server($primary->{id})->config, number => $cluster->number, is_certain => $is_certain };
        background(Regent::Act::Gate->new(cluster => $cluster)->announce($change)
                ->else(sub { $cluster->alert(announce => error_text($_[0]), 'error'); Future->done }));
    }
    $self->guard->keep($snapshot, $primary);
    return await $self->repairs->start_due($snapshot, $primary, sub { $self->watcher->note_outcome(@_) });
}

sub _tell_troubles ($self, $snapshot, $primary) {
    my $cluster = $self->cluster;
    for my $row ($snapshot->{servers}->@*) {
        my $channel = $row->{channel};
        my $trouble =
              !is_up($row)                                  ? 'cannot be reached'
            : $row == $primary                              ? $row->{read_only} && 'is the primary, but read-only'
            : $channel && $channel->{applier} ne 'running'  ? 'does not apply what it receives'
            : $channel && $channel->{receiver} ne 'running' ? 'does not receive from its source'
            :                                                 undef;
        $cluster->alert("server $row->{id}" => $trouble ? "$row->{id} $trouble" : undef);
    }
    return if now < ($self->{rehearsed_at} // -5) + 5;
    $self->{rehearsed_at} = now;
    my %plan    = rehearse($snapshot, $primary);
    my $blocker = first { $_->{code} ne 'paused' } $plan{crash}{refusals}->@*;
    return $cluster->alert(blocked => $blocker && "a failover would be refused now: $blocker->{text}");
}

1;
