package Regent::Compat::Manager;

use v5.26;
use warnings;
use experimental 'signatures';

# masterha_manager: Regent's monitor, which ends after one failover.

use parent 'Regent::Compat::Run';

use IO::Async::Timer::Periodic;
use Regent::Act::Gate;
use Regent::Compat::Command;
use Regent::Compat::Rules    qw(against_failover against_filters against_health against_start);
use Regent::Decide::Topology qw(is_up row_of);
use Regent::Service::Monitor;
use Regent::Util::Async qw(background loop);
use Regent::Util::Error qw(error_text fail);

sub flags ($self) {
    return $self->common_flags, $self->failover_flags,
        qw(ignore_fail_on_start skip_ssh_check|skip_check_ssh wait_on_monitor_error=i check_repl_health monitor_only);
}

sub is_interactive ($self) { return $self->option('interactive') }
sub log_file       ($self) { return $self->option('check_only') ? undef : $self->SUPER::log_file }
sub checked_exit   ($self) { return 1 }

sub run ($self, @) {
    if ($self->option('check_only')) {
        $self->check;
        $self->clean_up;
        $self->log->info('Got exit code 0 (Not master dead).');
        return $self->checked_exit;
    }
    setpgrp if !$self->is_interactive;
    $self->claim;
    $self->status_file->write_state(10);
    local @SIG{qw(INT TERM HUP QUIT)} = (sub (@) { $self->clean_up; exit 1 }) x 4;

    # After a manager died in mid-failover, the servers pass no check until that is finished.
    if (!$self->cluster->store->get('journal')->get && !eval { $self->check; $self->cluster->lock->acquire->get; 1 }) {
        my $error = $@;
        $self->linger(31, 'wait_on_monitor_error');
        die $error;
    }
    my $exit = $self->_monitor;
    $self->linger(51, 'wait_on_failover_error') if $exit && $self->{is_dead};
    $self->clean_up;
    return $exit;
}

sub failed ($self, $error) {
    $self->SUPER::failed($error);
    $self->log->info('Got exit code 1 (Not master dead).') if $self->{log};
    return 1;
}

sub check ($self) {
    my $cluster = $self->cluster;
    $self->log->warning($_) for $self->config->warnings->@*;
    my ($survey, $primary) = $self->discover;
    $self->refuse_if(against_start($survey, $primary, $self->options->%*));
    $self->refuse_if(against_health($survey, $primary, $self->option(seconds_behind_master => 30)))
        if $self->option('check_repl_health');
    $self->refuse_if(map { $_->failure } grep { !$_->is_ready } $cluster->binlog_nodes->@*)
        if !$self->option('ignore_binlog_server_error');
    $self->{to} = $self->chosen_server;
    $self->log->warning("a failover would be refused: $_")
        for $self->against_error_flag, $self->against_recent_failover;

    return Regent::Act::Gate->new(cluster => $cluster)
        ->announce({ to => $cluster->server($primary->{id})->config, number => $cluster->number })->get
        if is_up($primary);
    fail(declined => 'the primary is not alive')
        if $self->is_interactive && !$self->agrees('Master is not currently alive. Proceed?');
    return;
}

# True lets the failover start.
sub primary_is_dead ($self, $watcher, $operation) {
    my $snapshot = $operation->snapshot;
    my $primary  = row_of($snapshot, $operation->record->{primary});
    my @reasons  = (
        against_failover($snapshot, $primary), against_filters($snapshot, $primary),
        $self->against_error_flag,             $self->against_recent_failover
    );
    if (@reasons) {
        $self->log->error("Got ERROR: $_") for @reasons;
        $self->{exit} = 1;
        $watcher->stop(1);
        return 0;
    }
    $self->begin_failover;
    return 1;
}

sub _monitor ($self) {
    my $monitor = Regent::Service::Monitor->new(
        config  => $self->config,
        policy  => $self->policy,
        logging => { file => $self->log_file, format => \&Regent::Compat::Command::log_line }
    );
    $self->policy->@{qw(request before_failover on_outcome)} = (
        { to => $self->{to}, skip_repoint => $self->option('skip_change_master') },
        sub (@arguments) { $self->_before_failover($monitor, @arguments) },
        sub ($watcher, $record) { $self->_after_operation($watcher, $record) },
    );
    loop->attach_signal($_ => sub (@) { $monitor->stop }) for qw(INT TERM HUP QUIT);
    $self->{edited} = $self->_edit_time;
    my $interval = $self->config->get('ping_interval');
    loop->add(
        IO::Async::Timer::Periodic->new(
            first_interval => 0.1,
            interval       => $interval < 1 ? $interval : 1,
            reschedule     => 'drift',
            on_tick        => sub (@) { $self->_tick($monitor) }
        )->start
    );
    $monitor->run($self->cluster)->get;
    return $self->{exit} // 1;
}

sub _edit_time ($self) { return join ' ', (stat $self->config->file)[1, 7, 9] }

# MHA reads its config again at a failover, so edits are picked up as they are made.
sub _tick ($self, $monitor) {
    my $watcher = $monitor->watcher;
    return if $self->{is_dead} || !$watcher->primary || $watcher->stopping;
    $self->config($monitor->config);
    $self->status_file->write_state(
        $watcher->doubt && $watcher->doubt->{name} ne 'alive' ? 20 : 0,
        $self->config->find_server($watcher->primary)->{hostname}
    );
    $self->log->info('Ping(' . $self->config->get('ping_type') . q{) succeeded, waiting until MySQL doesn't respond..})
        if !$watcher->doubt && !$self->{pinged}++;
    return if $self->{edited} eq $self->_edit_time;
    $self->{edited} = $self->_edit_time;
    return background($monitor->reload);
}

sub _before_failover ($self, $monitor, $watcher, $operation) {
    $self->{is_dead} = 1;
    $self->status_file->write_state(21);
    $self->log->warning('Master is down!');
    $self->log->info('Got exit code 20 (Master dead).');
    return $self->primary_is_dead($watcher, $operation);
}

# A failover that a dead manager had only begun is undone, and then decided afresh.
sub _after_operation ($self, $watcher, $record) {
    return if ($record->{kind} // '') ne 'failover' || !$self->{is_dead} && !$record->{opened};
    $self->{exit} = eval { $self->conclude($record) } // do { $self->log->error(error_text($@)); 10 };
    return $watcher->stop(1);
}

1;
