package Regent::Compat::ConfHost;

use v5.26;
use warnings;
use experimental 'signatures';

# masterha_conf_host.

use parent 'Regent::Compat::Command';

use Regent::Config::Edit qw(add_section remove_section);
use Regent::Util::Error 'fail';

sub flags ($self) { return qw(conf=s command=s hostname=s block=s params=s) }

sub run ($self, @unknown) {
    say {*STDERR} "Ignoring $_" for map { s/=.*//sr } @unknown;
    my ($file, $command, $host) = ($self->config_file, $self->option(command => ''), $self->option('hostname'));
    my $block   = $self->option('block') // 'server_' . ($host // fail(usage => '--hostname or --block is required'));
    my $section = $block =~ /\Aserver/ ? $block : "server$block";
    fail(usage => "[$section] is no server's section") if $section eq 'server default';

    if ($command eq 'add') {
        my @settings =
            map { /\A\s*(\w+)\s*=\s*(.*?)\s*\z/s ? ($1, $2) : fail(usage => '--params takes name=value;name=value') }
            grep { /\S/ } split /;/, $self->option(params => '');
        add_section($file, $section, hostname => $host // fail(usage => '--hostname is required'), @settings);
        say "Wrote $section entry to $file .";
        return 0;
    }
    fail(usage => '--command must be add or delete') if $command !~ /\A(?:delete|remove)\z/;
    say remove_section($file, $section)
        ? "Deleted $section entry from $file ."
        : "Entry $section not found from $file .";
    return 0;
}

1;
