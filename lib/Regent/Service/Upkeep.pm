package Regent::Service::Upkeep;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A watcher's round, every ping_interval: read all servers, remember them, and start whatever repair is due.

use List::Util 'any';
use Regent::Decide::Ackers 'may_be_fenced_by_hand';
use Regent::Decide::Election 'doubt_about_tables';
use Regent::Decide::Topology qw(find_primary has_restarted is_up no_primary_text usurpers);
use Regent::Observe::Restart 'examine_restart';
use Regent::Observe::Survey 'identify_process';
use Regent::Service::Announcer;
use Regent::Service::Charge;
use Regent::Service::Comeback;
use Regent::Service::Drift;
use Regent::Service::Guard;
use Regent::Service::Proxies;
use Regent::Service::Receivers;
use Regent::Service::Relapses;
use Regent::Service::Repairs;
use Regent::Service::SemiSync;
use Regent::Service::Sentinel;
use Regent::Service::SpareAckers;
use Regent::Service::Stall;
use Regent::Service::Troubles;
use Regent::Util::Async qw(background now value_within);

use Class::Tiny qw(watcher),
    {
    charge       => sub ($self) { Regent::Service::Charge->new(watcher => $self->watcher, upkeep => $self) },
    comeback     => sub ($self) { Regent::Service::Comeback->new(watcher => $self->watcher) },
    announcer    => sub ($self) { Regent::Service::Announcer->new($self->_context) },
    drift        => sub ($self) { Regent::Service::Drift->new($self->_context) },
    semisync     => sub ($self) { Regent::Service::SemiSync->new(watcher => $self->watcher) },
    troubles     => sub ($self) { Regent::Service::Troubles->new(cluster => $self->cluster) },
    guard        => sub ($self) { Regent::Service::Guard->new(cluster => $self->cluster) },
    sentinel     => sub ($self) { Regent::Service::Sentinel->new(cluster => $self->cluster) },
    stall        => sub ($self) { Regent::Service::Stall->new(cluster => $self->cluster) },
    receivers    => sub ($self) { Regent::Service::Receivers->new($self->_context) },
    relapses     => sub ($self) { Regent::Service::Relapses->new($self->_context) },
    spare_ackers => sub ($self) { Regent::Service::SpareAckers->new($self->_context) },
    proxies      => sub ($self) { Regent::Service::Proxies->new($self->_context) },
    repairs      => sub ($self) { Regent::Service::Repairs->new($self->_context, sentinel => $self->sentinel) },
    };

use constant { SSH_RETRY_SECONDS => 5, EVENT_SECONDS => 5, BACKLOG_SECONDS => 10, HOST_BLOCKED => 1129 };

sub cluster  ($self) { return $self->watcher->cluster }
sub _context ($self) { return (cluster => $self->cluster, manager => $self->watcher->manager) }

async sub round ($self) {
    my ($watcher, $cluster) = ($self->watcher, $self->cluster);
    my $manager = $watcher->manager;
    return if $manager->is_moving_primary || !await $self->charge->take;

    my $generation = $manager->generation;
    my $is_stale   = sub { $generation != $manager->generation || $watcher->stopping };
    my $snapshot   = await $cluster->snapshot(routine => 1);
    return                                                if $is_stale->();
    return $self->charge->stand_by($cluster->lock->rival) if $cluster->lock->rival;
    $self->keep($snapshot);
    $watcher->election->tell_fitness($snapshot, idle => !$manager->operation && !$watcher->doubt) if $watcher->election;
    $self->start_helpers($snapshot);
    $self->_unblock_hosts($snapshot) if !$cluster->policy->{observe};

    my ($primary, $why) = find_primary($snapshot);
    $cluster->alert(topology => $why && no_primary_text($why));
    $self->_watch($primary && $primary->{id});
    return if (await $self->charge->has_given_way($snapshot, $primary)) || !$primary || $is_stale->();

    $self->sentinel->review($snapshot, $primary, $manager->operation && $manager->operation->record->{server})
        if $self->_may_act;
    await $self->_check_for_stall($snapshot, $primary);
    return                                                 if $is_stale->();
    return await $self->_note_contest($snapshot, $primary) if !is_up($primary);
    return if $self->_may_act && await $self->relapses->mend($snapshot, $primary);
    return if await $self->comeback->is_pending($snapshot, $primary, may_act => $self->_may_act);

    await Future->needs_all($self->_list_events($primary), $self->_judge_restarts($snapshot, $primary));
    return if $is_stale->();
    background($self->drift->refresh($snapshot, $primary));
    $self->_learn($snapshot, $primary);
    $self->proxies->keep($snapshot, $primary, may_act => $self->_may_act);
    return if $cluster->policy->{observe};
    await($self->_may_act ? $self->_mend($snapshot, $primary) : $self->guard->disarm);
    return await $cluster->memory->save_if_due;
}

sub keep ($self, $snapshot) {
    return $self->{kept} = { snapshot => $snapshot, at => now, generation => $self->watcher->manager->generation };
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

async sub finish ($self) {
    $self->sentinel->stop;
    return if $self->watcher->state ne 'watching' || $self->cluster->policy->{observe};
    $self->cluster->memory->set(alarm => undef);
    await $self->guard->disarm;
    return await $self->cluster->memory->save;
}

sub _may_act ($self) { return !$self->cluster->policy->{observe} && !$self->cluster->memory->is_paused }

sub _watch ($self, $id) {
    my $watcher = $self->watcher;
    $self->cluster->log->info(($self->cluster->policy->{observe} ? 'observing ' : 'watching ') . $id)
        if $self->cluster->log->is_news(watching => $id) && $id;
    return if $watcher->state eq 'watching' && ($watcher->primary // '') eq ($id // '');
    $watcher->primary($id);
    $self->drift->forget_vip;
    $watcher->doubt(undef);
    $watcher->state('watching');
    return $watcher->wake;
}

async sub _check_for_stall ($self, $snapshot, $primary) {
    my $watcher = $self->watcher;
    return if $watcher->doubt && $watcher->doubt->{name} ne 'stalled';
    my $stall = await $self->stall->look($snapshot, $primary, may_write => $self->_may_act);
    return if $watcher->doubt && $watcher->doubt->{name} ne 'stalled';
    $watcher->doubt($stall && { $stall->%{qw(name reason)} });
    $self->{lacks_acker} = $stall && $stall->{for_ack};
    $self->cluster->alert(stall => $stall && "$primary->{id}: stalled: $stall->{reason}. See 'regent status'");
    return $stall && $stall->{fail_over} && await $watcher->replace_live_primary($snapshot, $primary, $stall);
}

async sub _list_events ($self, $primary) {
    return if now < ($self->{events_listed_at}{ $primary->{id} } // -EVENT_SECONDS) + EVENT_SECONDS;
    $self->{events_listed_at} = { $primary->{id} => now };
    return $primary->{events} = await value_within(1, $self->cluster->server($primary->{id})->enabled_events);
}

sub start_helpers ($self, $snapshot) {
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

# A server that thaws works through the probes that gave up on it, and counts each against the host that it came from.
sub _unblock_hosts ($self, $snapshot) {
    my @channels = grep { $_ && $_->{receiver_error} } map { $_->{channel} } $snapshot->{servers}->@*;
    for my $server ($self->cluster->servers) {
        my $id         = $server->id;
        my $was_probed = now < ($server->hung_up_at // -BACKLOG_SECONDS) + BACKLOG_SECONDS;
        my $blocks     = any { $_->{source} eq $id && $_->{receiver_error}{code} == HOST_BLOCKED } @channels;
        next if !$was_probed && !$blocks || $self->{unblocking}{$id} && !$self->{unblocking}{$id}->is_ready;
        $self->{unblocking}{$id} = background($server->forget_connect_errors->else_done);
    }
    return;
}

sub _note_contest ($self, $snapshot, $primary) {
    my $memory = $self->cluster->memory;
    return Future->done
        if $self->cluster->policy->{observe} || $memory->data->{contested} || !usurpers($snapshot, $primary->{id});
    $memory->set(contested => 1);
    return $memory->save;
}

# Before a replica that has restarted is remembered anew, what it was before tells whether a crash can have left holes.
async sub _judge_restarts ($self, $snapshot, $primary) {
    my $cluster = $self->cluster;
    for my $row (grep { $_ != $primary && has_restarted($_) && $_->{channel} } $snapshot->{servers}->@*) {
        my $boot_id = ($snapshot->{memory}{processes}{ $row->{id} } // {})->{boot_id};
        my $doubt =
            doubt_about_tables($snapshot, $row, await examine_restart($cluster, $row, $row->{remembered}, $boot_id))
            // next;
        $cluster->memory->mark(doubted => $row->{id}, $doubt);
        $cluster->alert(
            "holes $row->{id}" => "$row->{id} is promoted only as a last resort: $doubt. See 'regent check'");
    }
    return;
}

sub _learn ($self, $snapshot, $primary) {
    my $cluster = $self->cluster;
    my $former  = $cluster->memory->data->{primary} // $primary->{id};
    $cluster->learning->learn($snapshot, $primary);
    $cluster->alert("adoption $primary->{id}" =>
            "$primary->{id} has been made the primary in place of $former, and not by this manager")
        if $former ne $primary->{id};
    $self->semisync->tell_trouble($snapshot, $primary);
    return $self->troubles->review($snapshot, $primary, is_calm => !$self->watcher->doubt);
}

# A primary that is stalled may only be waiting for the receivers that a manager had stopped.
async sub _mend ($self, $snapshot, $primary) {
    my $doubt = $self->watcher->doubt;
    return if $doubt && $doubt->{name} ne 'stalled';
    await $self->receivers->put_right($snapshot, $primary);
    $self->semisync->keep($snapshot, $primary);
    return await $self->_relieve($snapshot, $primary) if $doubt;
    return                                            if $primary->{is_blocked};
    $self->drift->forget_vip                          if $self->announcer->mend_vip($snapshot, $primary);
    $self->announcer->announce_due($snapshot, $primary);
    $self->guard->keep($snapshot, $primary);
    return await $self->repairs->start_due($snapshot, $primary, sub { $self->watcher->note_outcome(@_) });
}

async sub _relieve ($self, $snapshot, $primary) {
    return if !$self->{lacks_acker} || may_be_fenced_by_hand($snapshot, $primary);
    await $self->spare_ackers->enlist_one($snapshot, $primary);
    return $self->repairs->start_rejoin($snapshot, $primary, sub { $self->watcher->note_outcome(@_) });
}

1;
