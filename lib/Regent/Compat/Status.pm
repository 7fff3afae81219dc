package Regent::Compat::Status;

use v5.26;
use warnings;
use experimental 'signatures';

# masterha_check_status. It reads the status file, and no database.

use parent 'Regent::Compat::Command';

use List::Util 'max';
use Regent::Compat::StatusFile;
use Regent::Util::Error 'fail';

sub flags ($self) {
    return $self->config_flags,
        qw(app=s status_dir|workdir=s ping_limit=i log_output=s all basedir=s baselog=s abort abort_timeout=i);
}

sub config_file ($self) {
    return $self->option('conf')
        // '/usr/local/masterha/conf/'
        . ($self->option('app') // fail(usage => '--conf=FILE or --app=NAME is required')) . '.cnf';
}

sub run ($self, @) {
    return $self->handle($self->_target) if !$self->option('all');
    my @exits = map { $self->_for_service($_) } map { m{/masterha_(.+)\z} } glob '/service/masterha_*';
    return max(0, @exits) ? 1 : 0;
}

sub handle ($self, $file, $log) {
    my ($state, $app) = ($file->read_state, $file->app);
    my $is_old = $state->{code} == 0 && $state->{age} > $self->option(ping_limit => 10);
    my $code   = $is_old ? 32 : $state->{code};
    my ($word, $master) = (Regent::Compat::StatusFile::word($code), 'master:' . ($state->{host} // ''));
    my %text = (
        0  => sub { "$app (pid:$state->{pid}) is running($word), $master" },
        2  => sub { "$app is stopped($word)." },
        10 => sub { "$app monitoring program is now on initialization phase($word). Ask again in a moment." },
        20 => sub { "$app master maybe down($word). $master" },
        21 => sub { "$app master maybe down($word). $master" },
        30 => sub { "$app monitoring waits for retrying to monitor master again($word). Ask again in a moment." },
        31 => sub { "$app servers are not correctly configured($word)." },
        32 => sub {
            $file->file
                . " behinds $state->{age} seconds!\n$app is running, but master_ping.health is too old($word). Maybe process hangs? $master";
        },
        50 => sub { "$app master is down and failover is running($word). $master" },
        51 => sub { "$app master is down and failover was not successful($word). $master" },
    );
    say $text{$code}->();
    say "Check $log for details." if $log && grep { $code == $_ } 20, 21, 31, 50, 51;
    return $code;
}

sub _target ($self) {
    my ($app, $directory) = map { $self->option($_) } qw(app status_dir);
    return (_file($directory, $app), $self->option('log_output')) if $app && $directory && !$self->option('conf');
    my $log = delete $self->options->{log_output};
    return (_file($directory // $self->config->get('manager_workdir'), $self->config->name),
        $self->config->get('manager_log') // $log);
}

sub _for_service ($self, $app) {
    my ($base, $logs) = map { $self->option($_) } qw(basedir baselog);
    my $one = ref($self)->new(
        options => {
            $self->options->%*,
            all        => 0,
            app        => $app,
            status_dir => $base && "$base/$app",
            log_output => $logs && "$logs/$app/$app.log"
        }
    );
    return eval { $one->run } // $one->failed($@);
}

sub _file ($directory, $app) { return Regent::Compat::StatusFile->new(directory => $directory, app => $app) }

1;
