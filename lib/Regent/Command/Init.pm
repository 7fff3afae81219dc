package Regent::Command::Init;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use Path::Tiny 'path';
use Regent::Cluster;
use Regent::Command::Check;
use Regent::Config;
use Regent::Config::Edit 'create_file';
use Regent::Config::Starter 'starter_text';
use Regent::Config::Typed qw(parse_address parse_settings);
use Regent::Observe::Discovery;
use Regent::Util::Error 'fail';

sub flags          ($self) { return qw(user=s password-file=s set=s@ yes|y dry-run json) }
sub most_arguments ($self) { return Regent::Config::File::MOST_SERVERS }

sub run ($self, @addresses) {
    fail(usage => 'name any one server: regent init HOST[:PORT] --user USER --password-file FILE') if !@addresses;
    my $file     = $self->_target;
    my @defaults = ($self->_account, parse_settings($self->option('set')));
    my $template = Regent::Config->template($self->option('global-conf'), @defaults)->get;
    my $found =
        Regent::Observe::Discovery->new(account => $template)->discover(map { [parse_address($_)] } @addresses)->get;
    fail(refused => join ' ', "$addresses[0] is no replica, and none of its replicas was found.", $found->{gaps}->@*)
        if $found->{servers}->@* < 2;

    my $text   = starter_text(\@defaults, $found->@{qw(servers gaps)});
    my @ids    = map { $_->{id} } $found->{servers}->@*;
    my %result = (file => $file, servers => \@ids, gaps => $found->{gaps});
    if ($self->option('dry-run')) {
        $self->print_result({ %result, text => $text }, "Would write $file:", '', split /\n/, $text);
        return 0;
    }
    create_file($file, $text);
    return $self->_check(\%result);
}

sub _target ($self) {
    my $file = $self->option('conf')
        || length $ENV{REGENT_CONF} ? $self->single_conf : Regent::Command::USUAL_PLACE . '/main.cnf';
    fail(usage => "$file exists, and is left as it is. Name another file with --conf") if -e $file || -l $file;
    fail(usage => 'there is no directory ' . path($file)->parent . '. Create it, or name another file with --conf')
        if !-d path($file)->parent;
    return $file;
}

sub _account ($self) {
    my ($user, $secret) = map { $self->option($_) } qw(user password-file);
    fail(usage => q{name Regent's account with --user, and the file that has its password with --password-file})
        if !length $user || !length $secret;
    fail(usage => "the config will name $secret, so that must be a file that stays") if -e $secret && !-f $secret;
    return (user => $user, password_file => path($secret)->absolute->stringify);
}

sub _check ($self, $result) {
    my $cluster = Regent::Cluster->new(config => $self->load_config($result->{file}));
    my $check   = Regent::Command::Check::examine($cluster);
    $cluster->shut_down;
    my $is_ready = $check->{ok} && !$result->{gaps}->@*;
    $self->print_result(
        { %$result, check => $check },
        "Wrote $result->{file}, with " . join(', ', $result->{servers}->@*) . '.',
        map({ "Not found: $_" } $result->{gaps}->@*),
        '',
        Regent::Command::Check::lines($check),
        '',
        'Next:      '
            . ($is_ready ? 'regent monitor' : 'mend the errors, and run regent check')
            . " --conf $result->{file}"
    );
    return $is_ready ? 0 : 10;
}

1;

__END__

=head1 NAME

regent init - find a cluster, and write its config

=head1 SYNOPSIS

  regent init HOST[:PORT] ... --user USER --password-file FILE [--conf FILE] [--set NAME=VALUE ...] [--dry-run] [--json]

=head1 DESCRIPTION

Follows the replication from any one member to all the others, writes a short config that only you can read, and runs
C<regent check> on it. That prints the SQL or the setting for each thing that is missing. It changes no server, and never
overwrites a file. If it cannot find a replica, it says so: name that one too.

=head1 OPTIONS

=over

=item --user USER, --password-file FILE

Regent's account on the servers. The config names the file, and does not hold the password.

=item --conf FILE

The file to write, whose name is the cluster's. The default is REGENT_CONF, or F</etc/regent/clusters/main.cnf>.

=item --set NAME=VALUE

A line for C<[server default]>, such as C<ssh_user=regent> or C<semisync=1>.

=item --dry-run

Print the config instead.

=back

=head1 EXIT CODES

0 written, and ready; 1 no cluster was found; 2 bad usage; 10 written, but something is missing.

=cut
