package Regent::Compat::Run;

use v5.26;
use warnings;
use experimental 'signatures';

# What MHA's monitor and switches share: the cluster under MHA's policy, the flag files, and the log lines and
# report that scripts search.

use parent 'Regent::Compat::Command';

use Path::Tiny 'path';
use POSIX 'strftime';
use Sys::Hostname 'hostname';
use Regent::Cluster;
use Regent::Compat::Rules 'uses_gtids';
use Regent::Compat::StatusFile;
use Regent::Config::Edit 'remove_section';
use Regent::Decide::Topology qw(find_primary followers is_up);
use Regent::Observe::Survey 'survey';
use Regent::Operation::Report 'report_lines';
use Regent::Util::Error qw(error_text fail);
use Regent::Util::Printable 'printable_lines';

use Class::Tiny {
    log     => sub ($self) { $self->new_log($self->log_file) },
    cluster =>
        sub ($self) { Regent::Cluster->new(config => $self->config, log => $self->log, policy => $self->policy) },
    status_file => sub ($self) {
        Regent::Compat::StatusFile->new(directory => $self->config->get('manager_workdir'), app => $self->config->name);
    },
    policy => sub ($self) {
        +{
            seals              => 0,
            ends_idle_clients  => 0,
            waits_for_blockers => 0,
            refuses_errant     => 0,
            moves_semisync     => 0,
            moves_events       => 0,
            keeps_ring         => 0,
            stops_kept_channel => 0,
            demotes_deposed    => 0,
            reopens            => 0,
            attaches_laggards  => 0,
            announces          => 0,
            stands_by          => 0,
            publishes_first    => 1,
            opens_winner       => !$self->option('skip_disable_read_only'),
            reads_tail         => !$self->option('skip_save_master_binlog'),
            report             => sub ($, $record) { $self->report($record) },
        };
    },
};

sub common_flags ($self) {
    return $self->config_flags,
        qw(workdir|manager_workdir=s interactive=i new_master_host=s new_master_port=i seconds_behind_master=i
        remove_dead_master_conf|remove_orig_master_conf check_only);
}

sub failover_flags ($self) {
    return
        qw(log_output|manager_log=s dead_master_host=s dead_master_ip=s dead_master_port=i ssh_reachable=i last_failover_minute=i
        ignore_last_failover wait_on_failover_error=i skip_save_master_binlog skip_change_master skip_disable_read_only
        wait_until_gtid_in_sync=i ignore_binlog_server_error);
}

sub log_file ($self) { return $self->config->get('manager_log') }

sub failed ($self, $error) {
    return $self->SUPER::failed($error) if !$self->{log};
    $self->log->error('Got ERROR: ' . error_text($error));
    $self->clean_up;
    return 1;
}

sub clean_up ($self) {
    $self->status_file->remove;
    return $self->cluster->shut_down;
}

sub refuse_if ($self, @reasons) { return @reasons && fail(refused => join '; ', @reasons) }

sub claim ($self) {
    $self->cluster->store->claim
        or fail(refused => 'a manager is already running for ' . $self->config->name . '. Stop it first');
    return $self->cluster->memory->load->get;
}

sub chosen_server ($self) {
    my $host     = $self->option('new_master_host') // return;
    my $port     = $self->option(new_master_port => 3306);
    my ($server) = grep { $_->{hostname} eq $host && $_->{port} == $port } $self->config->servers->@*;
    return ($server // fail(usage => "$host:$port is not a configured server"))->{id};
}

# Logs the servers as MHA lists them, and returns the survey and the primary's row.
sub discover ($self, $survey = survey($self->cluster)->get) {
    my ($log,     @rows) = ($self->log, $survey->{servers}->@*);
    my ($primary, $why)  = find_primary($survey);
    my @replicas = $primary ? followers($survey, $primary->{id}) : ();
    $log->info('GTID failover mode = ' . (uses_gtids($survey) ? 1 : 0));
    for my $list (
        ['Dead Servers:',  grep { !is_up($_) } @rows],
        ['Alive Servers:', grep { is_up($_) } @rows],
        ['Alive Slaves:',  @replicas]
        )
    {
        $log->info($_) for shift @$list, map { '  ' . $self->label($_->{id}) } @$list;
    }
    fail(refused => "cannot tell which server is the primary: $why")    if !$primary;
    $log->info('Current Alive Master: ' . $self->label($primary->{id})) if is_up($primary);
    $log->info('', $self->_drawn($primary) . ' (current master)', map { ' +--' . $self->_drawn($_) } @replicas);
    return ($survey, $primary);
}

sub _drawn ($self, $row) {
    my $label = $self->config->find_server($row->{id})->{node_label};
    return $self->label($row->{id}) . ($label ? " ($label)" : '');
}

sub flag_file ($self, $name) {
    return path($self->config->get('manager_workdir'), $self->config->name . ".failover.$name");
}

sub against_error_flag ($self) {
    my $flag = $self->flag_file('error');
    return if !-e $flag || $self->option('ignore_last_failover');
    return "the last failover failed. Find out why, then remove $flag";
}

sub against_recent_failover ($self) {
    my $time = (stat $self->flag_file('complete'))[9];
    return
           if !$time
        || $self->option('ignore_last_failover')
        || time - $time >= 60 * $self->option(last_failover_minute => 480);
    return
          strftime('Last failover was done at %Y/%m/%d %H:%M:%S.', localtime $time)
        . ' That is too recent; remove '
        . $self->flag_file('complete')
        . ' to go on';
}

sub clear_flags ($self) {
    return unlink map { $self->flag_file($_) } qw(complete error);
}

sub begin_failover ($self) {
    $self->clear_flags;
    return $self->status_file->write_state(50);
}

sub exit_code ($self, $record) {
    return 1 if !$record->{opened};
    my $is_partial = $record->{error} || $record->{unpublished} || grep { ($record->{$_} // {})->%* } qw(left absent);
    $is_partial ||= $record->{kind} eq 'switch' && $record->{notes}->@*;
    return $is_partial ? 10 : 0;
}

sub conclude ($self, $record) {
    my $exit = $self->exit_code($record);
    $self->log->error("Got ERROR: $record->{error}")           if $record->{error} && !$record->{replicas};
    $self->flag_file($exit == 1 ? 'error' : 'complete')->touch if $record->{kind} eq 'failover';
    if (!$exit && $self->option('remove_dead_master_conf') && !$self->option('orig_master_is_new_slave')) {
        my $section = $self->config->find_server($record->{primary})->{section};
        $self->log->info("Deleted $section entry from " . $self->config->file . ' .')
            if remove_section($self->config->file, $section);
    }
    return $exit;
}

sub linger ($self, $state, $flag) {
    $self->status_file->write_state($state);
    local @SIG{qw(INT TERM HUP QUIT)} = (sub (@) { }) x 4;
    return sleep $self->option($flag => 0);
}

sub report ($self, $record) {
    my ($log, $exit) = ($self->log, $self->exit_code($record));
    my ($old, $new)  = map { $_ && $self->label($_) } @$record{qw(primary winner)};
    $log->error("Got ERROR: $record->{error}") if $record->{error};
    $log->info($_)
        for $record->{opened}
        ? (
        "New master is $new",
        ' All other slaves should start replication from here. Statement should be: ' . $self->_statement($record)
        )
        : ();
    if ($record->{kind} eq 'switch') {
        my $result =
            $exit == 1
            ? 'The switch was undone.'
            : "Switching master to $new "
            . ($exit ? 'done, but switching slaves partially failed.' : 'completed successfully.');
        return (join("\n", report_lines($record)), $result);
    }

    my $subject =
          $self->config->name
        . ": MySQL Master failover $old"
        . ($record->{opened} ? " to $new" : '')
        . ($exit             ? ''         : ' succeeded');
    my $result =
        $exit == 1
        ? q{Got Error so couldn't continue failover from here.}
        : "Master failover to $new "
        . ($exit ? 'done, but recovery on slave partially failed.' : 'completed successfully.');
    my @body = (
        "Master $old is down!",
        '',
        'Check MHA Manager logs at ' . join(':', hostname, $self->log_file // ()) . ' for details.',
        '',
        $self->is_interactive
        ? 'Started manual(interactive) failover.'
        : 'Started automated(non-interactive) failover.',
        $self->_progress($record, $old, $new),
        $record->{verdict} ? "Verdict: $record->{verdict}{name}: $record->{verdict}{reason}" : (),
        $result,
    );
    $log->info(report_lines($record), '', '----- Failover Report -----');
    return ($subject, join '', printable_lines(@body));
}

sub _progress ($self, $record, $old, $new) {
    my $config  = $self->config->find_server($record->{primary});
    my $has_ip  = $config->{master_ip_failover_script};
    my %trouble = map { ($record->{$_} // {})->%* } qw(absent left);
    return (
        $has_ip && $record->{withdrawn}                             ? "Invalidated master IP address on $old" : (),
        grep({ $_->{name} eq 'powered_off' } $record->{fences}->@*) ? "Power off $config->{hostname}."        : (),
        !$record->{opened}
        ? ()
        : (
            "Selected $new as a new master.",
            "$new: OK: Applying all logs succeeded.",
            $has_ip && !$record->{unpublished} ? "$new: OK: Activated master IP address." : (),
            map(
                {         $self->label($_)
                        . ': OK: '
                        . ($record->{channels}{$_}{by_gtid} ? '' : 'Applying all logs succeeded. ')
                        . "Slave started, replicating from $new" } ($record->{attached} // [])->@*),
            map({ $self->label($_) . ": ERROR: $trouble{$_}" } sort keys %trouble),
            $config->{skip_reset_slave} || $record->{skip_repoint} ? () : "$new: Resetting slave info succeeded.",
        ),
    );
}

sub _statement ($self, $record) {
    my ($server, $channel) = ($self->config->find_server($record->{winner}), $record->{channels}{ $record->{winner} });
    my $host = $server->{hostname} eq $server->{ip} ? $server->{ip} : "$server->{hostname} or $server->{ip}";
    my $place =
        $channel->{by_gtid} eq 'auto'
        ? 'MASTER_AUTO_POSITION=1'
        : "MASTER_LOG_FILE='$record->{position}{file}', MASTER_LOG_POS=$record->{position}{pos}";
    my $user = $server->{repl_user} // $channel->{user};
    return
        "CHANGE MASTER TO MASTER_HOST='$host', MASTER_PORT=$server->{port}, $place, MASTER_USER='$user', MASTER_PASSWORD='xxx';";
}

1;
