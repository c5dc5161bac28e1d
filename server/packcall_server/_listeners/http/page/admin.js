export function adminPage() {}
