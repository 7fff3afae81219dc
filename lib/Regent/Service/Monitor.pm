package Regent::Service::Monitor;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The process that serves one cluster: its directory, its control socket, its signals, and a watcher that a
# reload replaces.

use List::Util 'min';
use Regent::Cluster;
use Regent::Service::Control;
use Regent::Service::Steward;
use Regent::Service::Watcher;
use Regent::Util::Async qw(background delay failure_of loop now);
use Regent::Util::Error qw(error_text fail);
use Regent::Util::Log;
use Time::HiRes ();

# `logging` holds further arguments for Regent::Util::Log; `etcd` the URLs of the etcd that managers share, if any.
use Class::Tiny qw(config watcher etcd), { policy => sub { {} }, logging => sub { {} } };

use constant { START_SECONDS => 15, NOTICE_SECONDS => 1, MARGIN_SECONDS => 5 };

sub obey_signals ($self) {
    loop->attach_signal($_   => sub { $self->stop }) for qw(INT TERM);
    loop->attach_signal(HUP  => sub { background($self->reload) });
    loop->attach_signal(USR1 => sub { background($self->stop_when_idle) });
    return $self;
}

# $cluster is for a caller that has already claimed its directory.
async sub run ($self, $cluster = $self->_cluster($self->config)) {
    my $control  = $self->{control} = $self->policy->{observe} ? undef : $self->_open_directory($cluster);
    my $election = $self->etcd && $self->_join_election($cluster);

    # Perl's own warnings must not wait for standard error either.
    my $stderr = Regent::Util::Log->new(format => sub ($, $, $text) { $text });
    $SIG{__WARN__} //=
        sub ($text) { $stderr->warning(error_text($text)) };    ## no critic (RequireLocalizedPunctuationVars)

    my ($exit, $has_memory);
    while ($cluster) {
        $cluster->log->warning($_) for $cluster->config->warnings->@*;
        $self->watcher(
            Regent::Service::Watcher->new(cluster => $cluster, election => $election, has_memory => $has_memory));
        $exit = await $self->_watch;
        $cluster->shut_down;

        my $next = !$exit && !$self->{stopping} && delete $self->{next};
        $has_memory = $self->watcher->state eq 'watching';
        $next->$_($cluster->$_) for $next ? (qw(store learned_password), $has_memory ? 'memory' : ()) : ();
        $self->{reloaded} = { at => now };
        $cluster = $next;
    }
    await $election->leave if $election;
    $control->stop         if $control;
    $self->watcher->cluster->log->info('stopped');
    return $exit;
}

sub stop ($self) {
    $self->{stopping} = 1;
    $self->{abort}->fail('the monitor is stopping') if $self->{abort} && !$self->{abort}->is_ready;
    return $self->watcher && $self->watcher->stop;
}

async sub stop_when_idle ($self) {
    await $self->watcher->manager->when_idle while $self->watcher->manager->operation;
    return $self->stop;
}

# Signals that come while the config is being read lead to one more reading. A bad file leaves the old settings in force.
async sub reload ($self) {
    $self->{is_stale} = 1;
    return if $self->{is_reading};
    $self->{is_reading} = 1;
    while (delete $self->{is_stale} && !$self->{stopping}) {
        my $error = await failure_of($self->_read_config);
        delete $self->{wanted} if $error;
        $self->watcher->cluster->alert(reload => $error && 'the old settings stay in force: ' . error_text($error))
            if !$self->{stopping};
        $self->{changing} = background($self->_change_when_calm) if !$self->{changing} || $self->{changing}->is_ready;
    }
    $self->{is_reading} = 0;
    return;
}

async sub _read_config ($self) {
    my $config = await $self->config->reloaded($self->{abort} = Future->new);
    fail(usage => 'manager_workdir cannot change while the monitor runs')
        if $config->state_directory ne $self->config->state_directory;
    $self->{wanted} = $config->is_like($self->config) ? undef : $self->_cluster($config);
    return;
}

async sub _change_when_calm ($self) {
    my $watcher;
    while ($self->{wanted} && !$self->{stopping}) {
        $watcher = $self->watcher;
        my $obstacle = $self->_obstacle_to_change // last;
        my $log      = $watcher->cluster->log;
        $log->info("the new settings wait for $obstacle") if $obstacle && $log->is_news(waiting => $obstacle);
        await delay(0.05);
    }
    delete $self->{doubt};
    $self->watcher->cluster->log->is_news(waiting => undef);
    my $cluster = delete $self->{wanted};
    return if !$cluster || $self->{stopping};

    $self->{diagnoses_cut} = $watcher->doubt ? 1 + ($self->{diagnoses_cut} // 0) : 0;
    $cluster->log->info('reloading ' . $self->config->file);
    $self->config($cluster->config);
    $self->{next} = $cluster;
    return $watcher->stop;
}

# What a change must wait for, '' if that is not worth a line, or nothing. A new watcher begins its diagnosis afresh.
sub _obstacle_to_change ($self) {
    my ($watcher, $manager) = ($self->watcher, $self->watcher->manager);
    return '' if $watcher->stopping;
    return 'the ' . $_->kind for grep { defined } $manager->roll, $manager->operation;

    my $doubt = $watcher->doubt;
    if (!$doubt || $doubt->{name} eq 'alive') {
        delete $self->{doubt};
        return $self->_is_too_new ? '' : undef;
    }

    # A failover that was tried and refused is the end of the diagnosis, and the new settings may be what it needs.
    my $seen = $self->{doubt} //= { since => now, generation => $manager->generation };
    return if $manager->generation != $seen->{generation};
    return now < $seen->{since} + $self->_patience ? 'the diagnosis of the primary' : undef;
}

# After a reload, the watcher must get as far as noticing that the primary is gone.
sub _is_too_new ($self) {
    my $reloaded = $self->{reloaded};
    return 0 if !$reloaded || now > $reloaded->{at} + START_SECONDS;
    return 1 if $self->watcher->state eq 'starting';
    return now < NOTICE_SECONDS + ($reloaded->{seen_watching} //= now);
}

# It doubles with each diagnosis that was cut short, so that even the slowest gets to its end.
sub _patience ($self) {
    my @needs = map { $_->get('failure_timeout') + $_->get('failover_grace') } $self->config, $self->{wanted}->config;
    return (min(@needs) + MARGIN_SECONDS) * 2**($self->{diagnoses_cut} // 0);
}

async sub _watch ($self) {
    my $watcher = $self->watcher;
    return await $watcher->run if !$self->{control};
    my $steward = Regent::Service::Steward->new(watcher => $watcher);
    await $steward->prepare;
    return 0 if $watcher->stopping;
    background($steward->run);
    return await $watcher->run;
}

sub _cluster ($self, $config) {
    my $log = Regent::Util::Log->new(
        file  => $config->get('manager_log'),
        level => $config->get('log_level'),
        $self->logging->%*
    );
    return Regent::Cluster->new(config => $config, log => $log, policy => $self->policy);
}

sub _join_election ($self, $cluster) {
    require Regent::Service::Election;
    my $election = Regent::Service::Election->new(
        urls   => $self->etcd,
        config => $self->config,
        log    => $cluster->log,
        files  => $cluster->store
    );
    $cluster->store($election->store);
    return $election;
}

sub _open_directory ($self, $cluster) {

    # A command that runs without a monitor holds the directory for a moment.
    until ($cluster->store->claim) {
        fail(refused => 'another monitor is already running for ' . $cluster->name . ' on this host')
            if Regent::Service::Control->reach($self->config->state_directory);
        $cluster->log->info('waiting for a command to finish') if $cluster->log->is_news(claim => 1);
        Time::HiRes::sleep(0.05);
    }
    return Regent::Service::Control->serve($self->config->state_directory, sub { $self->watcher });
}

1;
